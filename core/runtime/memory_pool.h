// A device's freed memory, kept for reuse, since a driver's allocator is slow and may wait for the
// device. A block is freed on the host while kernels may still use it, so it remembers the streams
// that it was used on, and is handed only to work that is ordered after theirs.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "crossfuse/device.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

inline constexpr xf_stream kDefaultStream = nullptr;

// Thread-safe.
class MemoryPool {
  struct Queue;

 public:
  // One run's work on a stream. The stream may be destroyed once the run has returned, so the pool
  // later waits for an event in its place.
  class Lease {
   public:
    Lease(MemoryPool& pool, xf_stream stream) : pool_(pool), stream_(stream) {}

    // The run's kernels may use this tensor, which need not be the pool's. If the run made it and
    // is being captured, then any replay may, and the memory is never reused.
    absl::Status Use(const Tensor& tensor, bool made_by_run);
    // For a run that calls Allocate itself. Use does this when it first meets the pool's memory.
    void Begin();
    bool active() const { return queue_ != nullptr; }
    // After the run's last launch. If the run has not waited, and the device has no events, it
    // waits.
    absl::Status End(bool awaited);

   private:
    MemoryPool& pool_;
    const xf_stream stream_;
    std::optional<bool> capturing_;
    std::shared_ptr<Queue> queue_;
  };

  explicit MemoryPool(Device& device) : device_(device) {}
  ~MemoryPool();

  // Memory for work on `stream`, or with none, memory that no run is using.
  absl::StatusOr<std::shared_ptr<void>> Allocate(int64_t bytes, std::optional<xf_stream> stream);
  // As Tensor::Empty.
  absl::StatusOr<Tensor> Empty(DType dtype, const Sizes& sizes, const Sizes& strides,
                               xf_stream stream);

  // Whether `base` stands for a whole buffer, so that its bits may say nothing of where that lies.
  // Whatever the plugin allocated does, and so does every base on a device that declares handles.
  bool IsHandle(void* base);
  void DeclareHandles() { only_handles_ = true; }

 private:
  struct Queue {
    xf_stream stream = nullptr;
    int leases = 0;
    bool unawaited = false;     // Whether a lease has ended with its work still queued.
    std::shared_ptr<void> end;  // An event after the last such.
    absl::flat_hash_set<int64_t> idle_sizes;

    bool quiet() const { return leases == 0 && !unawaited; }
  };
  struct Block {
    void* base = nullptr;
    int64_t size = 0;
    absl::InlinedVector<std::shared_ptr<Queue>, 1> users;
    bool captured = false;
  };
  struct Releaser {
    MemoryPool* pool;
    Block block;
    void operator()(void*);
  };

  int64_t SizeClass(int64_t bytes) const;
  std::shared_ptr<Queue> QueueOf(xf_stream stream);
  std::optional<Block> Take(int64_t size, std::optional<xf_stream> stream);
  void Shelve(Block block);
  absl::Status MarkEnd(Queue& queue);
  absl::Status Drain(xf_stream own);

  Device& device_;
  bool only_handles_ = false;
  std::mutex mutex_;                  // Guards the rest, with every queue and every block's users.
  absl::flat_hash_set<void*> bases_;  // Of every block, in use or not.
  absl::flat_hash_map<xf_stream, std::weak_ptr<Queue>> queues_;
  // By size and only user, or null for none. Those with several users are under size 0.
  absl::flat_hash_map<std::pair<int64_t, const Queue*>, std::vector<Block>> idle_;
  int64_t idle_bytes_ = 0;
  std::vector<void*> captured_;
};

}  // namespace crossfuse
