#include "runtime/executor.h"

#include <algorithm>
#include <optional>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/overlap.h"
#include "runtime/replay.h"
#include "runtime/run_memory.h"
#include "runtime/run_stream.h"

namespace crossfuse {
namespace {

// A failed check has a better name than its kernel's.
absl::Status Named(const BoundLaunch& launch, const absl::Status& status) {
  return status.ok() || absl::IsOutOfRange(status) ? status : InKernel(status, launch.info.name);
}

// What binding cannot check, since addresses change from call to call.
absl::Status CheckAddresses(const BoundPlan& bound, absl::Span<const Tensor> inputs) {
  const Device& device = bound.device();
  const bool on_host = bound.plan().offloaded || device.host_memory();
  bool updates = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i];
    if (on_host ? input.device && !input.device->host_memory() : input.device != &device) {
      return Invalid("input ", i, " is on ", input.device ? input.device->id() : "the host",
                     ", and the program takes its inputs on ", on_host ? "the host" : device.id());
    }
    if (!input.base && input.numel() > 0) return Invalid("input ", i, " has no memory");
    // On the host, weights that are mapped from a file may start at any byte.
    if (!on_host && AlignmentOf(input) < ByteSize(input.dtype)) {
      return Invalid("input ", i, " is not aligned to the size of its elements");
    }
    updates |= bound.plan().updated[i];
  }
  const auto overlap = updates ? FindOverlap(inputs, bound.plan().updated) : std::nullopt;
  if (!overlap) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "input ", overlap->written, " is updated, and shares memory with input ", overlap->other));
}

class Run {
 public:
  Run(const BoundPlan& bound, absl::Span<const Tensor> inputs, absl::Span<const Literal> scalars,
      Host& host)
      : bound_(bound),
        scalars_(scalars),
        host_(host),
        tracer_(host.tracer()),
        stream_(bound, host),
        memory_(bound, inputs, stream_) {}

  absl::StatusOr<std::vector<Tensor>> All() {
    absl::Status status = stream_.Begin();
    if (status.ok()) status = memory_.Begin();
    while (status.ok() && next_ != end_) {
      status = std::visit([this](auto own) { return Do(own); }, *next_++);
    }
    // Even after a failure, so that nothing is in flight and no fault is left for the next run.
    status.Update(stream_.Wait());
    status.Update(memory_.End());
    if (!status.ok()) {
      if (!updating_) return status;
      return absl::Status(status.code(),
                          absl::StrCat(status.message(), "; inputs may have been updated"));
    }
    std::vector<Tensor> outputs;
    outputs.reserve(bound_.plan().outputs.size());
    for (int slot : bound_.plan().outputs) outputs.push_back(memory_[slot]);
    return outputs;
  }

 private:
  absl::Status Do(auto step) { return memory_.Do(step); }

  absl::Status Do(step::Download step) {
    XF_RETURN_IF_ERROR(stream_.Wait());  // Nothing that a failed check made reaches the host.
    updating_ |= step.slot < bound_.plan().inputs;
    return memory_.Do(step);
  }

  absl::Status Do(step::Launch step) {
    const BoundLaunch& launch = bound_.launch(step.index);
    if (Replay* replay = tracer_ ? nullptr : launch.replay.get()) {
      const absl::StatusOr<bool> replayed = replay->Run(memory_, stream_, scalars_, updating_);
      if (replayed.value_or(true)) {
        next_ += replay->size() - 1;
        return replayed.status();
      }
    }
    const PreparedLaunch* prepared = &launch.usual;
    std::shared_ptr<const PreparedLaunch> realigned;
    LaunchOperands operands;
    if (!memory_.FindOperands(launch, scalars_, operands)) {
      for (size_t i = 0; i < launch.buffers.size(); ++i) {
        const int slot = launch.launch->buffers[i];
        if (bound_.layout(slot).numel() > 0) continue;
        XF_ASSIGN_OR_RETURN(operands.buffers[i], memory_.StandInFor(slot));
      }
      XF_ASSIGN_OR_RETURN(realigned, memory_.Realign(launch, operands));
      if (realigned) prepared = realigned.get();
      XF_RETURN_IF_ERROR(Named(launch, Choose(launch, prepared, operands)));
    }
    host_.OnLaunch(prepared->info);
    if (!stream_.device().host_memory() || !launch.is_long())
      return Launch(launch, *prepared, operands);
    return LaunchWithThoseAfter(launch, *prepared, operands);
  }

  absl::Status Choose(const BoundLaunch& launch, const PreparedLaunch*& prepared,
                      LaunchOperands& operands) {
    const auto make_room = [&]() -> absl::Status {
      if (prepared->workspace_size <= launch.usual.workspace_size) return absl::OkStatus();
      XF_ASSIGN_OR_RETURN(operands.workspace, memory_.LargerWorkspace(prepared->workspace_size));
      return absl::OkStatus();
    };
    XF_RETURN_IF_ERROR(make_room());
    if (!prepared->choice) return absl::OkStatus();
    XF_ASSIGN_OR_RETURN(prepared, prepared->choice->Choose(launch, operands, memory_, stream_));
    return make_room();
  }

  absl::Status Launch(const BoundLaunch& launch, const PreparedLaunch& prepared,
                      LaunchOperands& operands) {
    for (size_t i = 0; i < launch.matrices.size(); ++i) {
      operands.buffers[i].offset += launch.matrices[i].offset * ByteSize(launch.matrices[i].dtype);
    }
    updating_ |= launch.updates;
    if (tracer_) tracer_->BeginLaunch(prepared.info, launch.origin);
    const absl::Status status = stream_.Launch(launch, prepared, operands);
    if (tracer_) tracer_->EndLaunch();
    return Named(launch, status);
  }

  // Between launches on the host's processor, taking its lock back could mean waiting for its other
  // threads.
  absl::Status LaunchWithThoseAfter(const BoundLaunch& first, const PreparedLaunch& prepared,
                                    LaunchOperands& given) {
    absl::Status status;
    const Step* const second = next_;
    {
      const Blocking blocking(host_);
      status = Launch(first, prepared, given);
      for (; status.ok() && LaunchAt(next_) && !LaunchAt(next_)->replay; ++next_) {
        LaunchOperands operands;
        if (!memory_.FindOperands(*LaunchAt(next_), scalars_, operands)) break;
        status = Launch(*LaunchAt(next_), LaunchAt(next_)->usual, operands);
      }
    }
    for (const Step* step = second; step != next_; ++step)
      host_.OnLaunch(LaunchAt(step)->usual.info);
    return status;
  }

  const BoundLaunch* LaunchAt(const Step* step) const {
    const auto* launch = step == end_ ? nullptr : std::get_if<step::Launch>(step);
    return launch ? &bound_.launch(launch->index) : nullptr;
  }

  absl::Status Do(step::Call step) {
    const Call& call = bound_.plan().calls[step.index];
    XF_RETURN_IF_ERROR(stream_.Wait());
    absl::InlinedVector<Tensor, 4> operands, results(call.results.size());
    for (int slot : call.operands) operands.push_back(memory_[slot]);
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.results[i] >= 0) results[i] = bound_.layout(call.results[i]);
    }
    XF_RETURN_IF_ERROR(host_.Call(call.position, call.name, operands, bound_.call_symbols(),
                                  absl::MakeSpan(results)));
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.results[i] < 0) continue;
      if (!bound_.Fits(call.results[i], results[i]) ||
          (!results[i].base && results[i].numel() > 0)) {
        return Invalid("result ", i, " of ", call.name,
                       " lacks the memory, type, sizes or strides that the graph states");
      }
      XF_RETURN_IF_ERROR(memory_.Adopt(call.results[i], std::move(results[i])));
    }
    return absl::OkStatus();
  }

  const BoundPlan& bound_;
  const absl::Span<const Literal> scalars_;
  Host& host_;
  Tracer* const tracer_;
  RunStream stream_;
  RunMemory memory_;
  const Step* next_ = bound_.memory().steps.data();
  const Step* const end_ = next_ + bound_.memory().steps.size();
  bool updating_ = false;  // A step that writes to the caller's inputs has begun.
};

}  // namespace

absl::StatusOr<std::vector<Tensor>> Execute(const BoundPlan& bound, absl::Span<const Tensor> inputs,
                                            absl::Span<const Literal> scalars, Host& host,
                                            size_t trusted) {
  XF_RETURN_IF_ERROR(CheckAddresses(bound, inputs.first(inputs.size() - trusted)));
  return Run(bound, inputs, scalars, host).All();
}

}  // namespace crossfuse
