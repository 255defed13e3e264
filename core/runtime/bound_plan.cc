#include "runtime/bound_plan.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/library.h"
#include "runtime/log.h"
#include "runtime/overlap.h"
#include "runtime/tuner.h"

namespace crossfuse {
namespace {

constexpr int32_t kFullAlignment = 64;

Tensor LayoutOf(const Plan& plan, int id, absl::Span<const int64_t> symbols,
                absl::Span<const Tensor> inputs) {
  const DagNode& node = plan.dag[id];
  if (node.kind == NodeKind::kInput)
    return {node.dtype, inputs[node.ref].sizes, inputs[node.ref].strides};
  Tensor layout{.dtype = node.dtype, .offset = Evaluate(node.offset, symbols)};
  for (const Expr& size : node.shape) layout.sizes.push_back(Evaluate(size, symbols));
  for (const Expr& stride : node.strides) layout.strides.push_back(Evaluate(stride, symbols));
  return layout;
}

// What the graph could not check without knowing the inputs' strides and the symbols' values.
absl::Status CheckMemory(const Plan& plan, absl::Span<const int64_t> symbols,
                         absl::Span<const Tensor> inputs) {
  for (int id = 0; id < plan.dag.size(); ++id) {
    const DagNode& node = plan.dag[id];
    if (node.kind != NodeKind::kAlias && !node.must_be_stored()) continue;
    Tensor layout = LayoutOf(plan, id, symbols, inputs);
    XF_RETURN_IF_ERROR(layout.CheckLayout());
    if (layout.numel() == 0) continue;
    const Tensor owner = LayoutOf(plan, plan.dag.Owner(id), symbols, inputs);
    XF_RETURN_IF_ERROR(owner.CheckLayout());
    const int64_t width = ByteSize(node.dtype);
    auto describe = [&] {
      return absl::StrCat("sizes [", absl::StrJoin(layout.sizes, ", "), "] and strides [",
                          absl::StrJoin(layout.strides, ", "), "]");
    };
    if (layout.offset < 0 || layout.offset > (owner.span_bytes() - layout.span_bytes()) / width) {
      return Invalid("alias: ", describe(), " at offset ", layout.offset,
                     " reach outside a buffer of ", owner.span_bytes() / width, " elements");
    }
    if (node.kind != NodeKind::kAlias && MayOverlapItself(layout)) {
      return Invalid("cannot write to ", describe(), ": several elements share an address");
    }
  }
  return absl::OkStatus();
}

// The variants to compile for a launch: one, or else all that are to be timed for this choice.
struct Variants {
  std::vector<std::string> keys;
  std::optional<TuningChoice> choice;
};

absl::StatusOr<Variants> ChooseVariants(const Device& device, const Launch& launch,
                                        absl::Span<const int64_t> symbols,
                                        const Alignments& alignments, bool autotune) {
  std::vector<std::string> keys;
  if (autotune && IsTunable(launch.kernel)) {
    XF_ASSIGN_OR_RETURN(keys, CandidateVariants(device, launch.bytes, symbols, alignments));
  }
  if (keys.size() < 2) {
    XF_ASSIGN_OR_RETURN(std::string key,
                        device.plugin().Select(device.target(), launch.bytes, symbols, alignments));
    return Variants{{std::move(key)}};
  }
  XF_ASSIGN_OR_RETURN(TuningChoice choice, TuningChoice::For(device, launch.bytes, symbols, keys));
  if (const auto known = choice.Recall(); known && std::ranges::count(keys, *known) > 0) {
    return Variants{{*known}};
  }
  return Variants{std::move(keys), std::move(choice)};
}

// `blank`, made ready to run a variant.
absl::StatusOr<PreparedLaunch> PrepareVariant(Device& device, PreparedLaunch blank,
                                              const std::string& variant,
                                              absl::StatusOr<Executable> executable,
                                              absl::Span<const int64_t> symbols) {
  XF_ASSIGN_OR_RETURN(blank.executable, std::move(executable));
  std::string record;
  const StringSink sink(record);
  xf_prepare_args args{sizeof(args), symbols.data(), &sink, 0, 1};
  XF_RETURN_IF_ERROR(CallAbi(device.id(), device.plugin().table().prepare, device.handle(),
                             blank.executable.get(), &args));
  blank.variant = variant;
  blank.record.resize(record.size() / sizeof(PreparedLaunch::Block) + 1);
  std::memcpy(blank.record.data(), record.data(), record.size());
  blank.record_size = record.size();
  blank.workspace_size = args.workspace_size;
  blank.info.device = &device;
  blank.info.device_kernels = args.device_kernels;
  return blank;
}

}  // namespace

int32_t AlignmentOf(const Tensor& tensor) {
  const uintptr_t bits =
      (reinterpret_cast<uintptr_t>(tensor.base) + tensor.offset) | kFullAlignment;
  const int32_t alignment = static_cast<int32_t>(bits & -bits);
  return alignment >= 16 ? alignment : std::min(alignment, ByteSize(tensor.dtype));
}

absl::StatusOr<std::unique_ptr<BoundPlan>> BoundPlan::Bind(std::shared_ptr<const Plan> plan,
                                                           std::vector<int64_t> symbols,
                                                           absl::Span<const int64_t> plan_symbols,
                                                           absl::Span<const Tensor> inputs) {
  XF_RETURN_IF_ERROR(CheckMemory(*plan, plan_symbols, inputs));
  auto bound = std::make_unique<BoundPlan>();
  for (const Slot& slot : plan->slots) {
    bound->layouts_.push_back(LayoutOf(*plan, slot.node, plan_symbols, inputs));
    XF_RETURN_IF_ERROR(bound->layouts_.back().CheckLayout());
  }
  for (const Launch& launch : plan->launches) {
    BoundLaunch& own = bound->launches_.emplace_back();
    for (const Expr& symbol : launch.symbols) own.symbols.push_back(Evaluate(symbol, plan_symbols));
    for (int slot : launch.buffers) {
      own.usual.alignments.push_back(slot < std::ssize(inputs) ? AlignmentOf(inputs[slot])
                                                               : kFullAlignment);
    }
    for (size_t i = 0; i < launch.buffers.size(); ++i) {
      own.updates |= launch.buffers[i] < std::ssize(inputs) &&
                     launch.kernel.buffers[i].access != Access::kRead;
    }
    LaunchInfo& info = own.usual.info;
    info.name = launch.name;
    for (const Group& group : launch.groups) {
      const Cost cost = EstimateCost(plan->dag, group.lowered, plan_symbols);
      info.bytes_read += static_cast<int64_t>(cost.bytes_read);
      info.bytes_written += static_cast<int64_t>(cost.bytes_written);
    }
    for (int node : launch.matrices) {
      const Tensor& matrix = own.matrices.emplace_back(LayoutOf(*plan, node, plan_symbols, inputs));
      (node == launch.matrices.back() ? info.bytes_written : info.bytes_read) +=
          std::min(matrix.span_bytes(), matrix.numel() * ByteSize(matrix.dtype));
    }
    own.idle = info.bytes_written == 0;
  }
  bound->realigned_.resize(plan->launches.size());
  bound->plan_ = std::move(plan);
  bound->symbols_ = std::move(symbols);
  return bound;
}

absl::Status BoundPlan::Compile(Device& device, const CompileOptions& options) {
  options_ = options;
  std::vector<int> indices;
  std::vector<PreparedLaunch*> targets;
  for (int index = 0; index < std::ssize(launches_); ++index) {
    if (launches_[index].idle) continue;
    indices.push_back(index);
    targets.push_back(&launches_[index].usual);
  }
  return Prepare(device, indices, targets);
}

absl::Status BoundPlan::DescribeChecks(const Graph& graph, Device& device) {
  for (size_t i = 0; i < launches_.size(); ++i) {
    BoundLaunch& own = launches_[i];
    XF_ASSIGN_OR_RETURN(own.checks, LaunchChecks::For(plan_->launches[i].kernel, own.symbols, graph,
                                                      device, check_count_));
    check_count_ += static_cast<int>(own.checks.checks.size());
  }
  return absl::OkStatus();
}

absl::Status BoundPlan::Prepare(Device& device, absl::Span<const int> indices,
                                absl::Span<PreparedLaunch* const> targets) const {
  std::vector<Variants> variants;
  std::vector<KernelVariant> requests;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Launch& launch = plan_->launches[indices[i]];
    if (!launch.matrices.empty()) {
      absl::StatusOr<PreparedLaunch> prepared =
          PrepareVariant(device, *targets[i], "",
                         LoadMatmul(device, launches_[indices[i]].matrices, targets[i]->alignments,
                                    options_.numerics),
                         {});
      XF_RETURN_IF_ERROR(InKernel(prepared.status(), launch.name));
      *targets[i] = *std::move(prepared);
      variants.emplace_back();
      continue;
    }
    absl::StatusOr<Variants> chosen = ChooseVariants(device, launch, launches_[indices[i]].symbols,
                                                     targets[i]->alignments, options_.autotune);
    XF_RETURN_IF_ERROR(InKernel(chosen.status(), launch.name));
    for (const std::string& key : chosen->keys) requests.push_back({launch.bytes, key});
    variants.push_back(*std::move(chosen));
  }
  std::vector<absl::StatusOr<Executable>> executables = GetExecutables(device, requests);
  auto executable = executables.begin();
  for (size_t i = 0; i < indices.size(); ++i) {
    const Launch& launch = plan_->launches[indices[i]];
    const std::vector<int64_t>& symbols = launches_[indices[i]].symbols;
    std::vector<PreparedLaunch> ready;
    for (const std::string& key : variants[i].keys) {
      absl::StatusOr<PreparedLaunch> prepared =
          PrepareVariant(device, *targets[i], key, std::move(*executable++), symbols);
      if (prepared.ok()) {
        ready.push_back(*std::move(prepared));
      } else if (ready.empty()) {
        return InKernel(prepared.status(), launch.name);
      } else {
        Log(Topic::kTuning, absl::StrCat("kernel=", launch.name, " failed=\"",
                                         prepared.status().message(), "\" variant=\"", key, "\""));
      }
    }
    if (!ready.empty()) *targets[i] = ready.front();
    if (variants[i].choice) {
      targets[i]->tuner = std::make_shared<Tuner>(*std::move(variants[i].choice), launch, symbols,
                                                  std::move(ready));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const PreparedLaunch>> BoundPlan::Realign(
    Device& device, int index, const Alignments& alignments) const {
  constexpr size_t kMaxKept = 32;
  const std::lock_guard lock(mutex_);
  auto& kept = realigned_[index];
  for (const auto& prepared : kept) {
    if (prepared->alignments == alignments) return prepared;
  }
  auto prepared = std::make_shared<PreparedLaunch>(
      PreparedLaunch{.alignments = alignments, .info = launches_[index].usual.info});
  XF_RETURN_IF_ERROR(Prepare(device, {index}, {prepared.get()}));
  if (kept.size() == kMaxKept) kept.erase(kept.begin());
  return kept.emplace_back(std::move(prepared));
}

}  // namespace crossfuse
