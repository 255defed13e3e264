#include "runtime/memory_pool.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"

namespace crossfuse {
namespace {

constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;

const xf_streams_extension* StreamsOf(const Device& device) {
  return FindExtension<xf_streams_extension>(device.plugin().table(), XF_EXTENSION_STREAMS);
}

}  // namespace

absl::Status MemoryPool::Lease::Use(const Tensor& tensor, bool made_by_run) {
  Releaser* releaser = std::get_deleter<Releaser>(tensor.owner);
  if (!releaser || releaser->pool != &pool_) return absl::OkStatus();
  if (!capturing_) {
    XF_ASSIGN_OR_RETURN(capturing_,
                        stream_ == kDefaultStream ? false : pool_.device_.IsCapturing(stream_));
  }
  if (!*capturing_ && !active()) Begin();
  const std::lock_guard lock(pool_.mutex_);
  Block& block = releaser->block;
  if (*capturing_) {
    block.captured |= made_by_run;
  } else if (std::ranges::count(block.users, queue_) == 0) {
    block.users.push_back(queue_);
  }
  return absl::OkStatus();
}

void MemoryPool::Lease::Begin() {
  const std::lock_guard lock(pool_.mutex_);
  queue_ = pool_.QueueOf(stream_);
  ++queue_->leases;
}

absl::Status MemoryPool::Lease::End(bool awaited) {
  absl::Status status;
  if (!awaited && stream_ != kDefaultStream && !pool_.MarkEnd(*queue_).ok()) {
    status = pool_.device_.Synchronize(stream_);
    awaited = true;
  }
  const std::lock_guard lock(pool_.mutex_);
  const std::shared_ptr<Queue> queue = std::move(queue_);
  --queue->leases;
  queue->unawaited |= !awaited;
  if (!queue->quiet()) return status;
  for (int64_t size : std::exchange(queue->idle_sizes, {})) {
    auto entry = pool_.idle_.extract({size, queue.get()});
    if (entry.empty()) continue;
    for (Block& block : entry.mapped()) pool_.Shelve(std::move(block));
  }
  return status;
}

absl::Status MemoryPool::MarkEnd(Queue& queue) {
  const xf_streams_extension* streams = StreamsOf(device_);
  if (!streams) return absl::UnimplementedError("it has no events");
  const std::lock_guard lock(mutex_);
  if (!queue.end) {
    xf_event event = nullptr;
    XF_RETURN_IF_ERROR(CallAbi(device_.id(), streams->event_create, device_.handle(), &event));
    queue.end.reset(event, [streams, device = device_.handle()](xf_event done) {
      streams->event_destroy(device, done);
    });
  }
  return CallAbi(device_.id(), streams->event_record, device_.handle(), queue.end.get(),
                 queue.stream);
}

void MemoryPool::Releaser::operator()(void*) {
  const std::lock_guard lock(pool->mutex_);
  if (block.captured) return pool->captured_.push_back(block.base);
  pool->idle_bytes_ += block.size;
  pool->Shelve(std::move(block));
}

void MemoryPool::Shelve(Block block) {
  auto& users = block.users;
  users.erase(std::remove_if(users.begin(), users.end(), std::mem_fn(&Queue::quiet)), users.end());
  Queue* const user = users.size() == 1 ? users[0].get() : nullptr;
  if (user) user->idle_sizes.insert(block.size);
  const int64_t size = users.size() > 1 ? 0 : block.size;
  idle_[{size, user}].push_back(std::move(block));
}

MemoryPool::~MemoryPool() {
  Drain(kDefaultStream).IgnoreError();
  for (void* base : captured_) device_.plugin().table().free(device_.handle(), base);
}

// Eight classes to each doubling. A simulator gets the exact size, so that it sees every overrun.
int64_t MemoryPool::SizeClass(int64_t bytes) const {
  if (device_.simulated()) return bytes;
  const int64_t step = std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8, 256);
  return (bytes + step - 1) / step * step;
}

std::shared_ptr<MemoryPool::Queue> MemoryPool::QueueOf(xf_stream stream) {
  std::weak_ptr<Queue>& known = queues_[stream];
  std::shared_ptr<Queue> queue = known.lock();
  if (!queue) known = queue = std::make_shared<Queue>(Queue{stream});
  return queue;
}

std::optional<MemoryPool::Block> MemoryPool::Take(int64_t size, std::optional<xf_stream> stream) {
  const auto take = [&](const Queue* user) -> std::optional<Block> {
    const auto it = idle_.find({size, user});
    if (it == idle_.end() || it->second.empty()) return std::nullopt;
    Block block = std::move(it->second.back());
    it->second.pop_back();
    idle_bytes_ -= size;
    return block;
  };
  std::optional<Block> block = stream ? take(QueueOf(*stream).get()) : std::nullopt;
  // What no run has used may still have its owner's work on the default stream.
  if (!block && stream.value_or(kDefaultStream) == kDefaultStream) block = take(nullptr);
  return block;
}

absl::StatusOr<std::shared_ptr<void>> MemoryPool::Allocate(int64_t bytes,
                                                           std::optional<xf_stream> stream) {
  const int64_t size = SizeClass(std::max<int64_t>(bytes, 1));
  std::unique_lock lock(mutex_);
  Block block = Take(size, stream).value_or(Block{.size = size});
  if (stream && block.users.empty()) block.users.push_back(QueueOf(*stream));
  const bool too_much_is_idle = idle_bytes_ > kMaxIdleBytes;
  lock.unlock();
  if (!block.base) {
    const auto allocate = [&] {
      return CallAbi(device_.id(), device_.plugin().table().alloc, device_.handle(), size,
                     &block.base);
    };
    if (too_much_is_idle) XF_RETURN_IF_ERROR(Drain(stream.value_or(kDefaultStream)));
    absl::Status status = allocate();
    if (absl::IsResourceExhausted(status)) {
      XF_RETURN_IF_ERROR(Drain(stream.value_or(kDefaultStream)));
      status = allocate();
    }
    XF_RETURN_IF_ERROR(status);
    lock.lock();
    bases_.insert(block.base);
    lock.unlock();
  }
  void* const base = block.base;
  return std::shared_ptr<void>(base, Releaser{this, std::move(block)});
}

absl::StatusOr<Tensor> MemoryPool::Empty(DType dtype, const Sizes& sizes, const Sizes& strides,
                                         xf_stream stream) {
  Tensor tensor{.dtype = dtype,
                .sizes = sizes,
                .strides = strides.empty() ? RowMajorStrides(sizes) : strides,
                .device = &device_};
  XF_RETURN_IF_ERROR(tensor.CheckLayout());
  XF_ASSIGN_OR_RETURN(tensor.owner, Allocate(tensor.span_bytes(), stream));
  tensor.base = tensor.owner.get();
  return tensor;
}

bool MemoryPool::IsHandle(void* base) {
  if (only_handles_) return true;
  const std::lock_guard lock(mutex_);
  return bases_.contains(base);
}

// Gives the idle blocks back to the driver, once their work has ended. It leaves those of a run
// that is under way on another stream than the caller's, since no event follows that work yet.
absl::Status MemoryPool::Drain(xf_stream own) {
  std::vector<Block> blocks;
  std::vector<xf_stream> streams = {kDefaultStream};
  std::vector<std::shared_ptr<void>> events;
  {
    const auto is_busy = [&](const std::shared_ptr<Queue>& queue) {
      return queue->leases > 0 && queue->stream != own && queue->stream != kDefaultStream;
    };
    const std::lock_guard lock(mutex_);
    for (auto& [key, list] : std::exchange(idle_, {})) {
      for (Block& block : list) {
        const bool stays = std::ranges::any_of(block.users, is_busy);
        if (!stays) {
          idle_bytes_ -= block.size;
          bases_.erase(block.base);
        }
        (stays ? idle_[key] : blocks).push_back(std::move(block));
      }
    }
    absl::erase_if(queues_, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [stream, known] : queues_) {
      const std::shared_ptr<Queue> queue = known.lock();
      if (!queue || stream == kDefaultStream || is_busy(queue)) continue;
      if (queue->leases > 0) {
        streams.push_back(stream);
      } else if (queue->end) {
        events.push_back(queue->end);
      }
    }
  }
  absl::Status status;
  for (xf_stream stream : streams) status.Update(device_.Synchronize(stream));
  for (const std::shared_ptr<void>& event : events) {
    double seconds = 0;
    status.Update(CallAbi(device_.id(), StreamsOf(device_)->event_elapsed, device_.handle(),
                          event.get(), event.get(), &seconds));
  }
  for (const Block& block : blocks) device_.plugin().table().free(device_.handle(), block.base);
  return status;
}

}  // namespace crossfuse
