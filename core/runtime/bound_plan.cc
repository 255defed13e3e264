#include "runtime/bound_plan.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/overlap.h"
#include "runtime/fault_monitor.h"
#include "runtime/replay.h"

namespace crossfuse {
namespace {

template <typename List>
List EvaluateAll(absl::Span<const Expr> exprs, absl::Span<const int64_t> symbols) {
  List values;
  for (const Expr& e : exprs) values.push_back(Evaluate(e, symbols));
  return values;
}

Tensor Evaluate(const Layout& layout, absl::Span<const int64_t> symbols) {
  return {.dtype = layout.dtype,
          .sizes = EvaluateAll<Sizes>(layout.sizes, symbols),
          .strides = EvaluateAll<Sizes>(layout.strides, symbols),
          .offset = Evaluate(layout.offset, symbols)};
}

std::string Describe(const Tensor& layout) {
  return absl::StrCat("sizes [", absl::StrJoin(layout.sizes, ", "), "] and strides [",
                      absl::StrJoin(layout.strides, ", "), "]");
}

absl::Status CheckRegion(const Region& region, absl::Span<const int64_t> symbols) {
  const Tensor elements = Evaluate(region.elements, symbols);
  XF_RETURN_IF_ERROR(elements.CheckLayout());
  if (elements.numel() == 0) return absl::OkStatus();
  const Tensor buffer = Evaluate(region.buffer, symbols);
  XF_RETURN_IF_ERROR(buffer.CheckLayout());
  const int64_t width = ByteSize(elements.dtype), offset = elements.offset;
  if (offset < 0 || offset > (buffer.span_bytes() - elements.span_bytes()) / width) {
    return Invalid("alias: ", Describe(elements), " at offset ", offset,
                   " reach outside a buffer of ", buffer.span_bytes() / width, " elements");
  }
  if (region.written && MayOverlapItself(elements)) {
    return Invalid("cannot write to ", Describe(elements), ": several elements share an address");
  }
  return absl::OkStatus();
}

bool StoresNothing(const Section& section, absl::Span<const int64_t> symbols) {
  uint64_t empty_axes = 0;
  for (int i = 0; i < section.rank(); ++i) {
    empty_axes |= uint64_t{Evaluate(section.extents[i], symbols) == 0} << i;
  }
  return std::ranges::all_of(section.stores, [&](const Store& store) {
    return (ScopeAxes(section, store) & empty_axes) != 0;
  });
}

BoundLaunch BindLaunch(const Plan& plan, const Launch& launch, absl::Span<const int64_t> symbols) {
  BoundLaunch bound{.launch = &launch,
                    .info = {.name = launch.name,
                             .bytes_read = Evaluate(launch.bytes_read, symbols),
                             .bytes_written = Evaluate(launch.bytes_written, symbols)}};
  for (int i = 0; i < std::ssize(launch.buffers); ++i) {
    bound.updates |= launch.buffers[i] < plan.inputs && launch.Writes(i);
  }
  if (const GeneratedKernel* kernel = launch.kernel()) {
    bound.symbols = EvaluateAll<std::vector<int64_t>>(kernel->symbols, symbols);
    bound.checks = kernel->checks;
    bound.empty = std::ranges::all_of(kernel->description.sections, [&](const Section& section) {
      return StoresNothing(section, bound.symbols);
    });
  } else {
    for (const Layout& matrix : std::get<LibraryMatmul>(launch.work).matrices) {
      bound.matrices.push_back(Evaluate(matrix, symbols));
    }
  }
  return bound;
}

// A launch may read only a few rows of an input, as of a table, and several may read the same one.
int64_t CountInputBytes(absl::Span<const BoundLaunch> launches, absl::Span<const Tensor> inputs) {
  std::vector<int64_t> read(inputs.size());
  for (const BoundLaunch& launch : launches) {
    for (int slot : launch.launch->buffers) {
      if (slot >= std::ssize(inputs) || launch.empty) continue;
      read[slot] =
          std::max(read[slot], std::min(launch.info.bytes_read, inputs[slot].span_bytes()));
    }
  }
  return static_cast<int64_t>(std::min(std::accumulate(read.begin(), read.end(), 0.0), 0x1p62));
}

}  // namespace

absl::StatusOr<std::unique_ptr<BoundPlan>> BoundPlan::Bind(std::shared_ptr<const Plan> plan,
                                                           absl::Span<const int64_t> symbols,
                                                           absl::Span<const Tensor> inputs) {
  if (std::ssize(symbols) != plan->symbols || std::ssize(inputs) != plan->inputs) {
    return Invalid("the plan takes ", plan->symbols, " symbols and ", plan->inputs, " inputs");
  }
  for (const Region& region : plan->regions) XF_RETURN_IF_ERROR(CheckRegion(region, symbols));
  auto bound = std::make_unique<BoundPlan>();
  for (const Slot& slot : plan->slots) {
    XF_RETURN_IF_ERROR(bound->layouts_.emplace_back(Evaluate(slot.layout, symbols)).CheckLayout());
  }
  std::vector<int32_t> alignments(plan->slots.size(), kFullAlignment);
  for (int i = 0; i < plan->inputs; ++i) {
    if (!bound->Fits(i, inputs[i])) {
      return Invalid("input ", i, " must be ", Name(bound->layout(i).dtype), " with ",
                     Describe(bound->layout(i)));
    }
    alignments[i] = AlignmentOf(inputs[i]);
  }
  for (const Launch& launch : plan->launches) {
    BoundLaunch& own = bound->launches_.emplace_back(BindLaunch(*plan, launch, symbols));
    own.first_check = bound->check_count_;
    bound->check_count_ += static_cast<int>(own.checks.size());
  }
  for (const Step& step : plan->steps) {
    if (const auto* upload = std::get_if<step::Upload>(&step)) {
      alignments[upload->slot] = alignments[upload->source];
    } else if (const auto* launch = std::get_if<step::Launch>(&step)) {
      BoundLaunch& own = bound->launches_[launch->index];
      if (own.empty) continue;
      for (int slot : own.launch->buffers) own.usual.alignments.push_back(alignments[slot]);
    }
    bound->steps_.push_back(step);
  }
  bound->input_bytes_ = CountInputBytes(bound->launches_, inputs);
  bound->call_symbols_ = EvaluateAll<std::vector<int64_t>>(plan->call_symbols, symbols);
  bound->realigned_.resize(plan->launches.size());
  bound->plan_ = std::move(plan);
  return bound;
}

bool BoundPlan::Fits(int slot, const Tensor& tensor) const {
  const Tensor& wanted = layouts_[slot];
  if (tensor.dtype != wanted.dtype || tensor.sizes != wanted.sizes ||
      tensor.strides.size() != wanted.strides.size()) {
    return false;
  }
  for (int d = 0; d < wanted.rank(); ++d) {
    if (wanted.sizes[d] > 1 && tensor.strides[d] != wanted.strides[d]) return wanted.numel() == 0;
  }
  return true;
}

absl::Status BoundPlan::Load(Device& device, Preparer prepare, std::vector<int>* refused,
                             bool as_graphs) {
  const bool can_replay = Replay::IsOffered(device);
  as_graphs &= can_replay && !device.host_memory();
  XF_ASSIGN_OR_RETURN(const bool maps_records, device.faults().MapsRecords());
  device_ = &device;
  prepare_ = std::move(prepare);
  std::vector<LaunchRequest> requests;
  for (BoundLaunch& launch : launches_) {
    launch.in_graph_form = as_graphs;
    if (!launch.empty) requests.push_back({&launch, launch.usual.alignments});
  }
  std::vector<absl::StatusOr<PreparedLaunch>> prepared = prepare_(device, requests);
  absl::Status refusal;
  for (size_t i = 0; i < requests.size(); ++i) {
    const int index = static_cast<int>(requests[i].launch - launches_.data());
    BoundLaunch& launch = launches_[index];
    if (!prepared[i].ok()) {
      const absl::Status status = InKernel(prepared[i].status(), launch.info.name);
      if (!absl::IsUnimplemented(status) || !refused) return status;
      refusal.Update(status);
      refused->push_back(index);
      continue;
    }
    launch.usual = *std::move(prepared[i]);
    if (launch.checks.empty() || !maps_records) continue;
    std::vector<std::string> messages;
    for (const Check& check : launch.checks) messages.push_back(check.message);
    XF_ASSIGN_OR_RETURN(launch.fatal_records, device.faults().FatalRecords(messages));
  }
  XF_RETURN_IF_ERROR(refusal);
  memory_ = PlanMemory(*plan_, steps_, layouts_, launches_, /*unbroken=*/as_graphs);
  PlaceOperands();
  if (can_replay) {
    Replay::Attach(memory_.steps, absl::MakeSpan(launches_),
                   as_graphs ? XF_REPLAY_GRAPH : XF_REPLAY_LAUNCHES);
  }
  return absl::OkStatus();
}

void BoundPlan::PlaceOperands() {
  for (size_t index = 0; index < launches_.size(); ++index) {
    BoundLaunch& launch = launches_[index];
    if (launch.empty) continue;
    for (size_t i = 0; i < launch.launch->buffers.size(); ++i) {
      const int slot = launch.launch->buffers[i];
      const auto [arena, offset] = memory_.slots[slot];
      launch.buffers.push_back(
          {PlaceOf(arena < 0 ? slot : arena), launch.usual.alignments[i], offset});
      launch.has_empty_buffer |= layouts_[slot].numel() == 0;
    }
    if (const GeneratedKernel* kernel = launch.launch->kernel()) launch.scalars = kernel->scalars;
    if (const auto [arena, offset] = memory_.workspaces[index]; arena >= 0) {
      launch.workspace = {.place = PlaceOf(arena), .offset = offset};
    }
  }
}

absl::StatusOr<std::shared_ptr<const PreparedLaunch>> BoundPlan::Realign(
    const BoundLaunch& launch, const Alignments& alignments) const {
  constexpr size_t kMaxKept = 32;
  const std::lock_guard lock(mutex_);
  auto& kept = realigned_[&launch - launches_.data()];
  for (const auto& prepared : kept) {
    if (prepared->alignments == alignments) return prepared;
  }
  const LaunchRequest request{&launch, alignments};
  absl::StatusOr<PreparedLaunch> prepared = std::move(prepare_(*device_, {&request, 1})[0]);
  XF_RETURN_IF_ERROR(InKernel(prepared.status(), launch.info.name));
  if (kept.size() == kMaxKept) kept.erase(kept.begin());
  return kept.emplace_back(std::make_shared<PreparedLaunch>(*std::move(prepared)));
}

}  // namespace crossfuse
