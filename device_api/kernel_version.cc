// What each version of the kernel format has.
#include <algorithm>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse {
namespace {

// The format's enums are numbered from 1 and only ever appended to, so a version is described by
// the last value that it has of each. To add a value, add a row here; until then Verify refuses it.
struct Format {
  DType dtype;
  Access access;
  Instr::Kind instr;
  Op op;
  Stage::Kind stage;
  Combiner combiner;
  Store::Scope scope;
  Store::Mode mode;
};

constexpr Format kVersions[] = {
    {DType::kF64, Access::kReadWrite, Instr::Kind::kResult, Op::kPhilox, Stage::Kind::kScan,
     Combiner::kMoments, Store::Scope::kColumn, Store::Mode::kCombine},
    {DType::kF64, Access::kReadWrite, Instr::Kind::kResult, Op::kPhilox, Stage::Kind::kSoftmaxDot,
     Combiner::kMoments, Store::Scope::kAxes, Store::Mode::kCombine},
    {DType::kF64, Access::kReadWrite, Instr::Kind::kResult, Op::kPhilox, Stage::Kind::kSort,
     Combiner::kMoments, Store::Scope::kAxes, Store::Mode::kCombine},
};
static_assert(std::size(kVersions) == kKernelFormatVersion);

template <typename Enum>
uint32_t Since(Enum value, Enum Format::* last) {
  const int number = static_cast<int>(value);
  const auto has = [&](const Format& format) {
    return number >= 1 && number <= static_cast<int>(format.*last);
  };
  return std::ranges::find_if(kVersions, has) - kVersions + 1;
}

}  // namespace

uint32_t RequiredVersion(const Kernel& kernel) {
  uint32_t version = 1;
  auto use = [&](auto value, auto last) { version = std::max(version, Since(value, last)); };
  if (kernel.numerics.tf32) use(Stage::Kind::kDot, &Format::stage);
  for (DType dtype : kernel.scalars) use(dtype, &Format::dtype);
  for (const Buffer& buffer : kernel.buffers) {
    use(buffer.dtype, &Format::dtype);
    use(buffer.access, &Format::access);
  }
  for (const Section& section : kernel.sections) {
    if (section.local != 0) use(Stage::Kind::kDot, &Format::stage);
    for (const Instr& instr : section.body) {
      use(instr.kind, &Format::instr);
      use(instr.dtype, &Format::dtype);
      if (instr.kind == Instr::Kind::kOp) use(instr.op, &Format::op);
    }
    for (const Stage& stage : section.stages) {
      use(stage.kind, &Format::stage);
      use(stage.combiner, &Format::combiner);
    }
    for (const Store& store : section.stores) {
      use(store.scope, &Format::scope);
      use(store.mode, &Format::mode);
      use(store.combiner, &Format::combiner);
    }
  }
  return version;
}

}  // namespace crossfuse
