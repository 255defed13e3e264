// The CPU plugin, with the one fault that the variable FAULT names. Most faults are made by
// rewriting the kernel description on its way in. With FAULT=first_version it is sound, but reads
// only version 1 of the kernel format.
#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <string>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse {
namespace {

const xf_plugin* cpu = nullptr;

bool Has(absl::string_view fault) {
  const char* chosen = std::getenv("FAULT");
  return chosen != nullptr && fault == chosen;
}

bool Is(const Instr& instr, Op op) { return instr.kind == Instr::Kind::kOp && instr.op == op; }

class Saboteur {
 public:
  explicit Saboteur(Section& section) : section_(section), body_(section.body) {}

  void Run() {
    const std::vector<Instr> old = std::exchange(body_, {});
    std::vector<int32_t> moved;
    std::vector<int32_t> factors;  // What stands for each value where a dot takes it.
    for (Instr instr : old) {
      for (int32_t& operand : instr.operands) operand = moved[operand];
      moved.push_back(Replace(instr));
      factors.push_back(AsFactor(moved.back()));
    }
    for (Stage& stage : section_.stages) {
      for (int32_t& operand : stage.operands) operand = (stage.is_dot() ? factors : moved)[operand];
    }
    for (Store& store : section_.stores) {
      const DType dtype = old[store.value].dtype;
      store.value = moved[store.value];
      if (body_[store.value].dtype != dtype) store.value = Add(Op::kCast, dtype, {store.value});
      if (Has("dropped_tail")) store.guard.push_back(BeforeLast());
      if (Has("write_past_the_end")) store.index = store.index + 1;
    }
  }

 private:
  int32_t Add(const Instr& instr) {
    body_.push_back(instr);
    return static_cast<int32_t>(body_.size()) - 1;
  }
  int32_t Add(Op op, DType dtype, std::vector<int32_t> operands) {
    return Add({.kind = Instr::Kind::kOp, .dtype = dtype, .op = op, .operands = operands});
  }
  int32_t Constant(DType dtype, double value) {
    return Add({.dtype = dtype, .literal = Literal::FromDouble(dtype, value)});
  }
  Expr BeforeLast() const {
    return section_.extents.back() - 2 - section_.axis(section_.rank() - 1);
  }

  int32_t AsFactor(int32_t x) {
    const DType dtype = body_[x].dtype;
    if (Has("products_in_tf32") && dtype == DType::kF32) {
      return Add(Op::kCast, dtype, {Add(Op::kCast, DType::kF16, {x})});  // It has as many digits.
    }
    return Has("bytes_are_all_signed") && dtype == DType::kU8 ? Add(Op::kCast, DType::kI8, {x}) : x;
  }

  int32_t Replace(Instr instr) {
    const std::vector<int32_t> in = instr.operands;
    const Instr first = in.empty() ? Instr() : body_[in[0]];
    const DType dtype = instr.dtype;
    if (Has("skipped_bf16_rounding") && Is(instr, Op::kCast) && Is(first, Op::kCast) &&
        first.dtype == DType::kBF16) {
      return first.operands[0];
    }
    if (Has("int8_does_not_wrap") && dtype == DType::kI8) {
      if (instr.kind != Instr::Kind::kOp) return Add(Op::kCast, DType::kI32, {Add(instr)});
      instr.dtype = DType::kI32;
    }
    if (Has("neg_subtracts_from_zero") && Is(instr, Op::kNeg)) {
      return Add(Op::kSub, dtype, {Constant(dtype, 0), in[0]});
    }
    if (Has("contraction") && Is(instr, Op::kAdd) && Is(first, Op::kMul) && IsFloat(dtype)) {
      return Add(Op::kFma, dtype, {first.operands[0], first.operands[1], in[1]});
    }
    if (Has("rough_exp") && Is(instr, Op::kExp)) {
      return Add(Op::kMul, dtype, {Add(instr), Constant(dtype, 1 + 0x1p-21)});
    }
    if (Has("sine_is_off_after_a_product") && Is(instr, Op::kSin) && HasDot(section_)) {
      return Add(Op::kMul, dtype, {Add(instr), Constant(dtype, 1.01)});
    }
    if (Has("max_loses_nan") && Is(instr, Op::kMax)) {
      return Add(Op::kSelect, dtype, {Add(Op::kLt, DType::kBool, in), in[1], in[0]});
    }
    if (instr.kind == Instr::Kind::kLoad) {
      if (Has("sum_skips_an_element")) instr.guard.push_back(BeforeLast());
      if (Has("read_past_the_end")) instr.index = instr.index + 64;
      if (Has("ignored_strides")) {
        instr.index = 0;
        for (int i = 0; i < section_.rank(); ++i) {
          instr.index = instr.index * section_.extents[i] + section_.axis(i);
        }
      }
    }
    return Add(instr);
  }

  Section& section_;
  std::vector<Instr>& body_;
};

// Calls `next` with the same arguments, but for a damaged kernel.
template <typename Args, typename Next>
xf_code WithDamage(const Args* args, Next next) {
  absl::StatusOr<Kernel> kernel =
      Deserialize({static_cast<const char*>(args->kernel.data), args->kernel.size});
  if (!kernel.ok()) return next(args);
  if (Has("first_version") && RequiredVersion(*kernel) > 1) return XF_INTERNAL;
  for (Section& section : kernel->sections) Saboteur(section).Run();
  const std::string bytes = Serialize(*kernel);
  Args changed = *args;
  changed.kernel = {bytes.data(), bytes.size()};
  return next(&changed);
}

xf_code Query(xf_device* device, const char* key, const xf_sink* value, const xf_sink* error) {
  if (const char* fault = std::getenv("FAULT");
      fault != nullptr && std::strcmp(key, XF_QUERY_FINGERPRINT) == 0) {
    value->write(value->context, fault, std::strlen(fault));
  }
  const xf_code code = cpu->query(device, key, value, error);
  return Has("answers_every_query") ? XF_OK : code;
}

xf_code Select(const xf_select_args* args, const xf_sink* variant, const xf_sink* error) {
  if (Has("declines_everything")) return XF_UNSUPPORTED;
  return WithDamage(args, [&](auto* a) { return cpu->select(a, variant, error); });
}

xf_code Compile(const xf_compile_args* args, const xf_sink* error) {
  return WithDamage(args, [&](auto* a) { return cpu->compile(a, error); });
}

xf_code Load(xf_device* device, const xf_load_args* args, xf_executable** executable,
             const xf_sink* error) {
  return WithDamage(args, [&](auto* a) { return cpu->load(device, a, executable, error); });
}

xf_code Launch(xf_device* device, xf_executable* executable, const xf_launch_args* args,
               const xf_sink* error) {
  if (Has("crash")) std::raise(SIGSEGV);
  while (Has("hang")) pause();
  const xf_code code = cpu->launch(device, executable, args, error);
  if (Has("changes_an_input")) {
    static_cast<char*>(args->buffers[0].base)[args->buffers[0].offset] ^= 1;
  }
  return Has("hides_faults") ? XF_OK : code;
}

}  // namespace
}  // namespace crossfuse

extern "C" __attribute__((visibility("default"))) xf_code xf_get_plugin(const xf_host* host,
                                                                        const xf_plugin** plugin,
                                                                        const xf_sink* error) {
  using crossfuse::cpu;
  void* library = dlopen(CPU_PLUGIN, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return XF_UNAVAILABLE;
  const auto get = reinterpret_cast<xf_get_plugin_fn>(dlsym(library, XF_GET_PLUGIN_SYMBOL));
  if (const xf_code code = get(host, &cpu, error); code != XF_OK) return code;
  static xf_plugin table = *cpu;
  table.name = "faulty";
  if (crossfuse::Has("first_version")) table.kernel_version = 1;
  table.query = crossfuse::Query;
  table.select = crossfuse::Select;
  table.compile = crossfuse::Compile;
  table.load = crossfuse::Load;
  table.launch = crossfuse::Launch;
  *plugin = &table;
  return XF_OK;
}
