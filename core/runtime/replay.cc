#include "runtime/replay.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/run_memory.h"

namespace crossfuse {
namespace {

// Starting a graph costs the host about as much as two or three launches.
constexpr int kFewestKernels = 4;
constexpr int kMostRecordings = 4;
// A recording is updated, and not joined by another, if at most one launch in so many has changed.
constexpr int kUpdatedShare = 4;

const xf_replay_extension* ExtensionOf(const Device& device) {
  return FindExtension<xf_replay_extension>(device.plugin().table(), XF_EXTENSION_REPLAY);
}

// A launch whose faults are only flagged has to run alone. One that is being tuned may change.
bool CanBeRecorded(const BoundLaunch& launch) {
  return launch.launch->kernel() && !launch.has_empty_buffer && !launch.usual.choice &&
         (launch.checks.empty() || launch.fatal_records.base ||
          launch.usual.info.device->host_memory());
}

// On the host's processor, a recording saves gathering the threads anew for each long launch.
bool IsWorthRecording(absl::Span<const BoundLaunch* const> stretch) {
  if (!stretch.empty() && stretch[0]->usual.info.device->host_memory()) {
    return std::ranges::count_if(stretch, &BoundLaunch::is_long) > 1;
  }
  int kernels = 0;
  for (const BoundLaunch* launch : stretch) kernels += launch->usual.info.device_kernels;
  return kernels >= kFewestKernels;
}

}  // namespace

struct Replay::Context {
  RunMemory& memory;
  RunStream& stream;
  absl::Span<const Literal> scalars;
};

bool Replay::IsOffered(const Device& device) {
  const xf_replay_extension* extension = ExtensionOf(device);
  return extension && CallAbi(device.id(), extension->check, device.handle()).ok();
}

void Replay::Attach(absl::Span<const Step> steps, absl::Span<BoundLaunch> launches,
                    xf_replay_mode mode) {
  for (size_t first = 0, end = 0; first < steps.size(); first = std::max(end, first + 1)) {
    std::vector<const BoundLaunch*> stretch;
    for (end = first; end < steps.size(); ++end) {
      const auto* step = std::get_if<step::Launch>(&steps[end]);
      if (!step || !CanBeRecorded(launches[step->index])) break;
      stretch.push_back(&launches[step->index]);
    }
    if (!IsWorthRecording(stretch)) continue;
    launches[std::get<step::Launch>(steps[first]).index].replay =
        std::make_shared<Replay>(std::move(stretch), mode);
  }
}

Replay::Replay(std::vector<const BoundLaunch*> launches, xf_replay_mode mode)
    : launches_(std::move(launches)),
      extension_(*ExtensionOf(*launches_[0]->usual.info.device)),
      mode_(mode),
      info_{.device = launches_[0]->usual.info.device, .name = "replay", .device_kernels = 0} {
  using enum Variable::Kind;
  std::map<std::pair<Variable::Kind, int>, size_t> known;
  for (int position = 0; position < size(); ++position) {
    const auto use = [&](Variable::Kind kind, int index, int32_t alignment = 0) {
      const auto [entry, is_new] = known.try_emplace({kind, index}, variables_.size());
      if (is_new) variables_.push_back({kind, index, alignment});
      std::vector<int>& users = variables_[entry->second].users;
      if (users.empty() || users.back() != position) users.push_back(position);
    };
    const BoundLaunch& launch = *launches_[position];
    for (const Operand& buffer : launch.buffers) use(kPlace, buffer.place, buffer.alignment);
    if (launch.workspace.place >= 0) use(kPlace, launch.workspace.place, kFullAlignment);
    for (int scalar : launch.scalars) use(kScalar, scalar);
    if (!launch.checks.empty()) use(kChecks, 0);
    if (launch.updates) first_update_ = std::min(first_update_, position);
    info_.device_kernels += launch.usual.info.device_kernels;
    info_.bytes_read += launch.info.bytes_read;
    info_.bytes_written += launch.info.bytes_written;
  }
}

// Whether the launches that use a place would run the recorded kernels at its present alignment.
bool Replay::KeepsKernels(const Context& run, const Variable& place) const {
  return std::ranges::all_of(place.users, [&](int position) {
    const BoundLaunch& launch = *launches_[position];
    LaunchOperands operands;
    run.memory.FindOperands(launch, run.scalars, operands);
    const auto realigned = run.memory.Realign(launch, operands);
    return realigned.ok() && (!*realigned || (*realigned)->executable == launch.usual.executable);
  });
}

// False if some memory is not aligned as the recorded variants need.
absl::StatusOr<bool> Replay::Read(const Context& run, Values& values) const {
  values.reserve(variables_.size());
  for (const Variable& variable : variables_) {
    xf_pointer address = {};
    switch (variable.kind) {
      case Variable::Kind::kScalar:
        values.emplace_back(run.scalars[variable.index].bits, 0);
        continue;
      case Variable::Kind::kPlace:
        if (run.memory.place(variable.index).alignment != variable.alignment &&
            !KeepsKernels(run, variable))
          return false;
        address = run.memory.place(variable.index).address;
        break;
      case Variable::Kind::kChecks: {
        XF_ASSIGN_OR_RETURN(address, run.stream.ChecksOf(*launches_[variable.users[0]]));
      }
    }
    values.emplace_back(reinterpret_cast<uintptr_t>(address.base), address.offset);
  }
  return true;
}

absl::Status Replay::Gather(const Context& run, int position, LaunchOperands& operands) const {
  const BoundLaunch& launch = *launches_[position];
  run.memory.FindOperands(launch, run.scalars, operands);
  if (launch.checks.empty()) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(operands.checks, run.stream.ChecksOf(launch));
  return absl::OkStatus();
}

// A launch counts once for each of its variables that has changed.
int Replay::CountChanges(const Recording& recording, const Values& values) const {
  size_t count = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != recording.values[i]) count += variables_[i].users.size();
  }
  return static_cast<int>(count);
}

absl::Status Replay::Record(const Context& run, const Values& values) {
  std::deque<LaunchOperands> operands(size());
  std::deque<xf_launch_args> args;
  std::vector<xf_recorded_launch> list;
  for (int i = 0; i < size(); ++i) {
    XF_RETURN_IF_ERROR(Gather(run, i, operands[i]));
    list.push_back({launches_[i]->usual.executable.get(),
                    &args.emplace_back(launches_[i]->usual.Args(operands[i]))});
  }
  const Device& device = run.stream.device();
  xf_recording* made = nullptr;
  {
    const Blocking blocking(run.stream.host());
    XF_RETURN_IF_ERROR(CallAbi(device.id(), extension_.record, device.handle(), mode_, list.data(),
                               size(), &made));
  }
  const auto destroy = [destroy = extension_.destroy, handle = device.handle()](xf_recording* r) {
    destroy(handle, r);
  };
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  recordings_.insert(recordings_.begin(), {{made, destroy}, run.stream.handle(), values});
  return absl::OkStatus();
}

absl::Status Replay::Update(const Context& run, const Values& values, Recording& recording) {
  absl::InlinedVector<int, 32> changed;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] == recording.values[i]) continue;
    changed.insert(changed.end(), variables_[i].users.begin(), variables_[i].users.end());
  }
  std::ranges::sort(changed);
  changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
  const Device& device = run.stream.device();
  for (int position : changed) {
    LaunchOperands operands;
    XF_RETURN_IF_ERROR(Gather(run, position, operands));
    const xf_launch_args args = launches_[position]->usual.Args(operands);
    XF_RETURN_IF_ERROR(CallAbi(device.id(), extension_.update, device.handle(),
                               recording.handle.get(), position, &args));
  }
  recording.values = values;
  return absl::OkStatus();
}

// Makes the first recording one with these values. Each stream has its own, since a device may
// order the launches of one recording even across streams.
absl::Status Replay::Provide(const Context& run, const Values& values) {
  auto nearest = recordings_.end();
  int fewest = INT32_MAX;
  for (auto it = recordings_.begin(); it != recordings_.end() && fewest > 0; ++it) {
    if (it->stream != run.stream.handle()) continue;
    if (const int changes = CountChanges(*it, values); changes < fewest) {
      std::tie(nearest, fewest) = std::pair(it, changes);
    }
  }
  const bool has_room = recordings_.size() < kMostRecordings;
  if (has_room && fewest > size() / kUpdatedShare) return Record(run, values);
  if (nearest == recordings_.end()) --nearest;  // More streams than recordings: they have to share.
  std::rotate(recordings_.begin(), nearest, nearest + 1);
  recordings_[0].stream = run.stream.handle();
  absl::Status status = fewest == 0 ? absl::OkStatus() : Update(run, values, recordings_[0]);
  if (!status.ok()) recordings_.erase(recordings_.begin());
  return status;
}

absl::StatusOr<bool> Replay::Run(RunMemory& memory, RunStream& stream,
                                 absl::Span<const Literal> scalars, bool& updating) {
  // A thread that waited here could hold a lock of the host's which the one that records needs.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || refused_) return false;
  Device& device = stream.device();
  // Sizes that come only once are not worth a driver's recording.
  if (!std::exchange(has_run_, true) && !device.host_memory()) return false;
  if (mode_ == XF_REPLAY_GRAPH && stream.borrowed()) {
    XF_ASSIGN_OR_RETURN(const bool capturing, device.IsCapturing(stream.handle()));
    if (capturing) return false;
  }
  const Context run{memory, stream, scalars};
  Values values;
  XF_ASSIGN_OR_RETURN(const bool aligned, Read(run, values));
  if (!aligned) return false;
  const absl::Status provided = Provide(run, values);
  if (absl::IsUnimplemented(provided)) return !(refused_ = true);
  XF_RETURN_IF_ERROR(provided);
  if (mode_ == XF_REPLAY_GRAPH) {
    stream.host().OnLaunch(info_);
  } else {
    for (const BoundLaunch* launch : launches_) stream.host().OnLaunch(launch->usual.info);
  }
  stream.Expect(launches_);
  int32_t failed = -1;
  std::optional<Blocking> blocking;
  if (device.host_memory()) blocking.emplace(stream.host());
  const absl::Status status = CallAbi(device.id(), extension_.launch, device.handle(),
                                      recordings_[0].handle.get(), stream.handle(), &failed);
  const bool is_known = !status.ok() && failed >= 0 && failed < size();
  updating |= first_update_ <= (is_known ? failed : size());
  if (status.ok()) return true;
  if (!is_known) return status;
  return device.host_memory() && absl::IsOutOfRange(status)
             ? stream.Explain(*launches_[failed], status)
             : InKernel(status, launches_[failed]->info.name);
}

}  // namespace crossfuse
