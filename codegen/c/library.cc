#include "c/library.h"

#include <utility>

#include "crossfuse/device_api/status.h"

namespace crossfuse::c {
namespace {

enum class Origin { kRequired, kPortable, kOptional };
enum class Types { kNone, kFloats, kHalves, kAll };

struct IntrinsicInfo {
  Intrinsic intrinsic;
  Origin origin;
  Types types;
};

#define XF_INFO(intrinsic, name, origin, pure, types, ...) \
  {Intrinsic::intrinsic, Origin::origin, Types::types},
constexpr IntrinsicInfo kIntrinsics[] = {XF_INTRINSICS(XF_INFO)};
#undef XF_INFO

bool Exists(const Function& function) {
  const std::optional<DType> dtype = function.dtype;
  if (const Op* op = std::get_if<Op>(&function.id)) {
    return dtype && ComputeType(*dtype) == *dtype && Accepts(Info(*op).types, *dtype);
  }
  const Types types = kIntrinsics[static_cast<int>(std::get<Intrinsic>(function.id))].types;
  if (!dtype || types == Types::kNone) return !dtype && types == Types::kNone;
  const bool is_half = ComputeType(*dtype) != *dtype;
  return types == Types::kAll || (IsFloat(*dtype) && is_half == (types == Types::kHalves));
}

}  // namespace

bool Library::Define(const Definition& definition) {
  Entry entry = {definition.body, {}, definition.function};
  for (const Function& used : definition.uses) entry.uses.push_back(used.name());
  return DefineText(definition.function.name(), std::move(entry));
}

bool Library::DefineText(std::string name, Entry entry) {
  return entries_.try_emplace(std::move(name), std::move(entry)).second;
}

const Library::Entry* Library::Find(absl::string_view name) const {
  static const Library* const portable = [] {
    auto* const library = new Library();
    for (const Definition& definition : PortableDefinitions()) library->Define(definition);
    return library;
  }();
  for (const Library* library : {this, portable}) {
    const auto found = library->entries_.find(name);
    if (found != library->entries_.end()) return &found->second;
  }
  return nullptr;
}

std::string Library::StandardName(Op op, Type type) const {
  const absl::string_view name = op == Op::kRem     ? "fmod"
                                 : op == Op::kRound ? "rint"
                                 : op == Op::kAbs   ? "fabs"
                                                    : Info(op).name;
  return absl::StrCat(name, type == kF32 ? f32_suffix_ : "");
}

absl::Status Library::DefineAll(absl::Span<const Definition> table) {
  entries_.reserve(table.size());
  for (const Definition& row : table) {
    if (!Exists(row.function)) return Invalid("there is no function ", row.function.name());
    if (!Define(row)) return Invalid("the dialect defines ", row.function.name(), " twice");
  }
  std::vector<Function> needed;
  for (const Definition& row : table) needed.insert(needed.end(), row.uses.begin(), row.uses.end());
  for (const IntrinsicInfo& info : kIntrinsics) {
    if (info.origin != Origin::kRequired) continue;
    if (info.types == Types::kNone) needed.push_back({info.intrinsic});
    for (DType dtype : kAllDTypes) {
      if (Exists({info.intrinsic, dtype})) needed.push_back({info.intrinsic, dtype});
    }
  }
  for (const Function& function : needed) {
    if (!Has(function)) return Invalid("the dialect has no ", function.name());
  }
  return absl::OkStatus();
}

}  // namespace crossfuse::c
