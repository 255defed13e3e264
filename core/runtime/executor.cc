#include "runtime/executor.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "runtime/fork_guard.h"
#include "runtime/memory_pool.h"
#include "runtime/offload.h"
#include "runtime/overlap.h"
#include "runtime/tuner.h"

namespace crossfuse {
namespace {

// Below this, letting other threads in would cost more than the launch.
constexpr int64_t kLongLaunchBytes = 1 << 18;
// Temporaries past this are not allocated early, since they could have taken turns in one place.
constexpr int64_t kMaxReservedBytes = 256 << 20;

// Strides matter only along dims that have several elements.
bool SameLayout(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.sizes != b.sizes || a.strides.size() != b.strides.size())
    return false;
  for (int d = 0; d < a.rank(); ++d) {
    if (a.sizes[d] > 1 && a.strides[d] != b.strides[d]) return a.numel() == 0;
  }
  return true;
}

class Run {
 public:
  Run(const BoundPlan& bound, const Arguments& arguments, Device& device, bool offload, Host& host)
      : bound_(bound),
        plan_(bound.plan()),
        arguments_(arguments),
        device_(device),
        host_(host),
        place_(offload || device.host_memory() ? nullptr : &device),
        borrowed_(place_ ? host.Stream() : std::nullopt),
        owned_(plan_.slots.size() - arguments.inputs.size()),
        lease_(device.pool(), stream()),
        records_(device, bound.check_count()) {
    if (offload) mirrors_.emplace(device, plan_.slots.size());
  }

  absl::StatusOr<std::vector<Tensor>> All() {
    absl::Status status = Begin();
    for (auto step = plan_.steps.begin(); status.ok() && step != plan_.steps.end(); ++step) {
      if (!updating_ && !mirrors_ && step->kind == Step::Kind::kLaunch &&
          bound_.launch(step->index).updates) {
        status = Reserve(step);
      }
      if (status.ok()) status = Do(*step);
    }
    // Even after a failure, so that nothing is in flight and no fault is left for the next run.
    status.Update(Wait());
    if (lease_.active()) {
      const Blocking blocking(host_);
      status.Update(lease_.End(/*awaited=*/!borrowed_));
    }
    if (!status.ok() && updating_) {
      return absl::Status(status.code(),
                          absl::StrCat(status.message(), "; inputs may have been updated"));
    }
    XF_RETURN_IF_ERROR(status);
    if (mirrors_) {
      for (int slot = 0; slot < std::ssize(arguments_.inputs); ++slot)
        XF_RETURN_IF_ERROR(Reveal(slot));
    }
    std::vector<Tensor> outputs;
    outputs.reserve(plan_.outputs.size());
    for (int slot : plan_.outputs) {
      XF_RETURN_IF_ERROR(Reveal(slot));
      outputs.push_back(At(slot));
    }
    return outputs;
  }

 private:
  const Tensor& At(int slot) const {
    const size_t inputs = arguments_.inputs.size();
    return slot < inputs ? arguments_.inputs[slot] : owned_[slot - inputs];
  }
  Tensor& Owned(int slot) { return owned_[slot - arguments_.inputs.size()]; }

  xf_stream stream() const { return borrowed_.value_or(kDefaultStream); }

  absl::Status Begin() {
    if (mirrors_) lease_.Begin();
    // A replay's fault is reported before this call has launched anything.
    if (device_.faults().replays_can_fault()) {
      XF_ASSIGN_OR_RETURN(const bool capturing, device_.IsCapturing(stream()));
      const Blocking blocking(host_);
      if (!capturing) XF_RETURN_IF_ERROR(device_.Synchronize(stream()));
    }
    if (!borrowed_) return absl::OkStatus();
    for (const Tensor& input : arguments_.inputs) {
      XF_RETURN_IF_ERROR(lease_.Use(input, /*made_by_run=*/false));
    }
    return absl::OkStatus();
  }

  absl::Status Do(const Step& step) {
    switch (step.kind) {
      case Step::Kind::kAllocate: return Allocate(step.index);
      case Step::Kind::kTakeOver: return TakeOver(step.index);
      case Step::Kind::kView: {
        const Tensor& layout = bound_.layout(step.index);
        const int base = plan_.slots[step.index].base;
        XF_RETURN_IF_ERROR(Reveal(base));
        XF_ASSIGN_OR_RETURN(Owned(step.index),
                            host_.View(At(base), layout.sizes, layout.strides, layout.offset));
        break;
      }
      case Step::Kind::kLaunch: return Launch(step.index);
      case Step::Kind::kCall: return Call(plan_.calls[step.index]);
      case Step::Kind::kFree:
        if (step.index < std::ssize(arguments_.inputs)) {
          if (device_.host_memory() || borrowed_) host_.Release(step.index);
          break;
        }
        Owned(step.index).owner.reset();
        if (mirrors_) mirrors_->Drop(step.index);
        break;
    }
    return absl::OkStatus();
  }

  absl::Status Allocate(int slot) {
    if (Owned(slot).owner) return absl::OkStatus();  // It was reserved.
    const Tensor& layout = bound_.layout(slot);
    XF_ASSIGN_OR_RETURN(Owned(slot), plan_.slots[slot].visible
                                         ? FromHost(layout.dtype, layout.sizes, layout.strides)
                                         : Scratch(layout.dtype, layout.sizes, layout.strides));
    return absl::OkStatus();
  }

  // Gives the slot the contents of a donated input, in that input's memory if the host allows.
  absl::Status TakeOver(int slot) {
    const int input = plan_.slots[slot].base;
    if (!host_.IsUnshared(input)) {
      XF_RETURN_IF_ERROR(Allocate(slot));
      return CopySpan(At(slot), At(input));
    }
    const Tensor& layout = bound_.layout(slot);
    XF_ASSIGN_OR_RETURN(Owned(slot), host_.View(At(input), layout.sizes, layout.strides, 0));
    return absl::OkStatus();
  }

  absl::Status CopySpan(const Tensor& to, const Tensor& from) {
    if (!place_) {
      std::memcpy(to.data(), from.data(), from.span_bytes());
      return absl::OkStatus();
    }
    in_flight_ = !borrowed_;
    return device_.Copy(XF_COPY_ON_DEVICE, {to.base, to.offset}, {from.base, from.offset},
                        from.span_bytes(), stream());
  }

  // Launches run one after another, so they can share one workspace.
  absl::Status GrowWorkspace(int64_t bytes) {
    if (bytes <= workspace_bytes_) return absl::OkStatus();
    workspace_owner_.reset();
    workspace_bytes_ = 0;
    XF_ASSIGN_OR_RETURN(Tensor memory, Scratch(DType::kU8, {bytes}, {1}));
    workspace_ = {memory.base, memory.offset};
    workspace_owner_ = std::move(memory.owner);
    workspace_bytes_ = bytes;
    return absl::OkStatus();
  }

  // Before an input is overwritten, takes the memory that the steps up to the next call will need,
  // so that running out of it leaves the inputs as they were.
  absl::Status Reserve(std::vector<Step>::const_iterator step) {
    int64_t temporary_bytes = 0, workspace_bytes = 0;
    for (; step != plan_.steps.end() && step->kind != Step::Kind::kCall; ++step) {
      if (step->kind == Step::Kind::kLaunch) {
        const PreparedLaunch& usual = bound_.launch(step->index).usual;
        workspace_bytes = std::max(
            workspace_bytes, usual.tuner ? usual.tuner->workspace_size() : usual.workspace_size);
      } else if (step->kind == Step::Kind::kAllocate) {
        if (!plan_.slots[step->index].visible) {
          temporary_bytes += bound_.layout(step->index).span_bytes();
          if (temporary_bytes > kMaxReservedBytes) continue;
        }
        XF_RETURN_IF_ERROR(Allocate(step->index));
      }
    }
    return GrowWorkspace(workspace_bytes);
  }

  absl::StatusOr<Tensor> FromHost(DType dtype, const Sizes& sizes, const Sizes& strides) {
    absl::StatusOr<Tensor> tensor = host_.Allocate(dtype, sizes, strides, place_);
    if (place_ && tensor.ok()) XF_RETURN_IF_ERROR(lease_.Use(*tensor, /*made_by_run=*/true));
    return tensor;
  }

  // Memory that only kernels touch.
  absl::StatusOr<Tensor> Scratch(DType dtype, const Sizes& sizes, const Sizes& strides) {
    if (mirrors_) return device_.pool().Empty(dtype, sizes, strides, kDefaultStream);
    return FromHost(dtype, sizes, strides);
  }

  absl::Status Reveal(int slot) {
    return mirrors_ ? mirrors_->Download(slot, At(slot)) : absl::OkStatus();
  }

  absl::Status Wait() {
    if (!in_flight_) return absl::OkStatus();
    in_flight_ = false;
    const Blocking blocking(host_);
    const absl::Status status = device_.Synchronize();
    const auto launched = std::exchange(unawaited_, {});
    if (status.ok()) return records_.Failure(std::exchange(unchecked_, {}));
    if (launched.empty() || absl::IsOutOfRange(status)) return status;
    std::vector<absl::string_view> names;
    for (int index : launched) {
      const std::string& name = plan_.launches[index].name;
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    return InKernel(status, absl::StrJoin(names, " or "));
  }

  // Where a kernel finds the slot.
  absl::StatusOr<const Tensor*> Reach(int slot, Access access) {
    const Tensor& tensor = At(slot);
    if (tensor.numel() == 0) {
      // A load that does not vary along an empty axis may be hoisted out of it, so it needs memory.
      Sizes sizes = tensor.sizes;
      for (int64_t& size : sizes) size = std::max<int64_t>(size, 1);
      XF_ASSIGN_OR_RETURN(stand_ins_.emplace_back(),
                          Scratch(tensor.dtype, sizes, bound_.layout(slot).strides));
      return &stand_ins_.back();
    }
    if (!mirrors_ || !plan_.slots[slot].visible) return &tensor;
    const NodeKind kind = plan_.dag[plan_.slots[slot].node].kind;
    if (access != Access::kRead) mirrors_->MarkWritten(slot);
    return mirrors_->Get(slot, tensor, kind == NodeKind::kInput || kind == NodeKind::kResult);
  }

  absl::Status Launch(int index) {
    const crossfuse::Launch& launch = plan_.launches[index];
    if (bound_.launch(index).idle) return absl::OkStatus();
    LaunchOperands operands;
    operands.stream = stream();
    Alignments alignments;
    for (size_t i = 0; i < launch.buffers.size(); ++i) {
      XF_ASSIGN_OR_RETURN(const Tensor* tensor,
                          Reach(launch.buffers[i], launch.kernel.buffers[i].access));
      operands.buffers.push_back({tensor->base, tensor->offset});
      alignments.push_back(AlignmentOf(*tensor));
    }
    for (size_t i = 0; i < launch.matrices.size(); ++i) {
      const Tensor& matrix = bound_.launch(index).matrices[i];
      operands.buffers[i].offset += matrix.offset * ByteSize(matrix.dtype);
    }
    for (int scalar : launch.scalars) operands.scalars.push_back(arguments_.scalars[scalar].bits);

    const PreparedLaunch* prepared = &bound_.launch(index).usual;
    std::shared_ptr<const PreparedLaunch> realigned;
    if (alignments != prepared->alignments) {
      const Blocking blocking(host_);
      const ForkGuard guard;
      XF_ASSIGN_OR_RETURN(realigned, bound_.Realign(device_, index, alignments));
      prepared = realigned.get();
    }
    in_flight_ = !device_.host_memory() && !borrowed_;
    if (in_flight_) unawaited_.push_back(index);
    if (Tuner* tuner = prepared->tuner.get()) {
      if (!tuner->winner()) XF_RETURN_IF_ERROR(Blame(Tune(*prepared, index, operands), launch));
      if (tuner->winner()) prepared = tuner->winner();
    }
    XF_RETURN_IF_ERROR(GrowWorkspace(prepared->workspace_size));
    operands.workspace = workspace_;
    host_.OnLaunch(prepared->info);
    std::optional<Blocking> blocking;
    if (device_.host_memory() &&
        prepared->info.bytes_read + prepared->info.bytes_written > kLongLaunchBytes) {
      blocking.emplace(host_);
    }
    return Blame(Start(*prepared, index, operands, /*awaited=*/!borrowed_), launch);
  }

  // Makes the launch, in the way that FaultMonitor describes for its checks.
  absl::Status Start(const PreparedLaunch& prepared, int index, LaunchOperands& operands,
                     bool awaited) {
    updating_ |= bound_.launch(index).updates && !mirrors_;
    const LaunchChecks& checks = bound_.launch(index).checks;
    if (!checks.can_fail()) return prepared.Run(operands);
    if (checks.fatal_records.base) {
      XF_ASSIGN_OR_RETURN(operands.checks, awaited ? records_.For(checks) : checks.fatal_records);
      if (awaited) unchecked_.push_back(&checks);
      return prepared.Run(operands);
    }
    absl::Status status;
    if (device_.host_memory()) {
      XF_ASSIGN_OR_RETURN(operands.checks, records_.For(checks));
      status = prepared.Run(operands);
    } else {
      const Blocking blocking(host_);
      status = prepared.RunAlone(operands);
    }
    if (!absl::IsOutOfRange(status)) return status;
    XF_RETURN_IF_ERROR(records_.Failure({&checks}));
    return checks.Candidates(status);
  }

  // A failed check has a better name than its kernel's.
  static absl::Status Blame(const absl::Status& status, const crossfuse::Launch& launch) {
    return absl::IsOutOfRange(status) ? status : InKernel(status, launch.name);
  }

  // Times the candidates on this call's own memory, but for copies of what they would update twice.
  // During a capture, or without room for those copies, it leaves the matter to a later call.
  absl::Status Tune(const PreparedLaunch& prepared, int index, LaunchOperands operands) {
    const crossfuse::Launch& launch = plan_.launches[index];
    Tuner& tuner = *prepared.tuner;
    XF_ASSIGN_OR_RETURN(const bool capturing, device_.IsCapturing(operands.stream));
    if (capturing) return absl::OkStatus();
    if (!GrowWorkspace(tuner.workspace_size()).ok()) return absl::OkStatus();
    operands.workspace = workspace_;
    std::vector<Tensor> copies;
    const std::vector<bool> updated = UpdatedBuffers(launch.kernel);
    for (size_t i = 0; i < updated.size(); ++i) {
      const int64_t bytes = At(launch.buffers[i]).span_bytes();
      if (!updated[i] || bytes == 0) continue;
      const xf_pointer original = operands.buffers[i];
      const int64_t skew = (reinterpret_cast<uintptr_t>(original.base) + original.offset) % 64;
      const absl::StatusOr<Tensor> copy = Scratch(DType::kU8, {skew + bytes}, {1});
      if (!copy.ok()) return absl::OkStatus();
      copies.push_back(*copy);
      operands.buffers[i] = {copy->base, copy->offset + skew};
      XF_RETURN_IF_ERROR(
          device_.Copy(XF_COPY_ON_DEVICE, operands.buffers[i], original, bytes, operands.stream));
    }
    // One launch shows whether these operands fail a check, so that none that is timed does.
    if (bound_.launch(index).checks.can_fail()) {
      XF_RETURN_IF_ERROR(Start(prepared, index, operands, /*awaited=*/true));
      const Blocking blocking(host_);
      XF_RETURN_IF_ERROR(device_.Synchronize(operands.stream));
      XF_RETURN_IF_ERROR(records_.Failure(std::exchange(unchecked_, {})));
    }
    const Blocking blocking(host_);
    const ForkGuard guard;
    return tuner.Tune(operands);
  }

  absl::Status Call(const CallSite& call) {
    const DagNode& node = plan_.dag[call.node];
    XF_RETURN_IF_ERROR(Wait());
    workspace_owner_.reset();
    workspace_bytes_ = 0;
    absl::InlinedVector<Tensor, 4> operands, results(call.results.size());
    for (int slot : call.operands) {
      XF_RETURN_IF_ERROR(Reveal(slot));
      operands.push_back(At(slot));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.results[i] >= 0) results[i] = bound_.layout(call.results[i]);
    }
    XF_RETURN_IF_ERROR(
        host_.Call(node.ref, node.name, operands, bound_.symbols(), absl::MakeSpan(results)));
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.results[i] < 0) continue;
      if (!SameLayout(results[i], bound_.layout(call.results[i])) ||
          (!results[i].base && results[i].numel() > 0)) {
        return Invalid("result ", i, " of ", node.name,
                       " lacks the memory, type, sizes or strides ", "that the graph states");
      }
      if (place_) XF_RETURN_IF_ERROR(lease_.Use(results[i], /*made_by_run=*/true));
      XF_ASSIGN_OR_RETURN(Owned(call.results[i]), Detach(std::move(results[i])));
    }
    return absl::OkStatus();
  }

  // A call may return a view of an input, whose old contents an update would take from under it.
  absl::StatusOr<Tensor> Detach(Tensor result) {
    const bool threatened = std::ranges::any_of(plan_.dag.updates, [&](const InputUpdate& update) {
      return MayOverlap(result, arguments_.inputs[plan_.dag[update.input].ref]);
    });
    if (!threatened) return result;
    XF_ASSIGN_OR_RETURN(Tensor copy, FromHost(result.dtype, result.sizes, result.strides));
    XF_RETURN_IF_ERROR(CopySpan(copy, result));
    return copy;
  }

  const BoundPlan& bound_;
  const Plan& plan_;
  const Arguments& arguments_;
  Device& device_;
  Host& host_;
  Device* const place_;  // Of the caller's tensors; null for host memory.
  const std::optional<xf_stream> borrowed_;
  absl::InlinedVector<Tensor, 8> owned_;  // The slots that follow the inputs.
  MemoryPool::Lease lease_;
  CheckRecords records_;
  absl::InlinedVector<const LaunchChecks*, 4> unchecked_;  // Their records are not yet read.
  std::vector<Tensor> stand_ins_;
  xf_pointer workspace_ = {};
  std::shared_ptr<void> workspace_owner_;
  int64_t workspace_bytes_ = 0;
  std::optional<Mirrors> mirrors_;
  bool updating_ = false;   // A launch that writes to the caller's inputs has been made.
  bool in_flight_ = false;  // On the default stream.
  absl::InlinedVector<int, 8> unawaited_;  // The launches among what is in flight.
};

}  // namespace

absl::StatusOr<std::vector<Tensor>> Execute(const BoundPlan& bound, const Arguments& arguments,
                                            Device& device, bool offload, Host& host) {
  return Run(bound, arguments, device, offload, host).All();
}

}  // namespace crossfuse
