// A bounded, thread-safe map.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace crossfuse {

// Keeps what was used lately: when the newer half is full, the older half is forgotten.
template <typename Key, typename Item>
class RecentMap {
 public:
  explicit RecentMap(size_t half) : half_(half) {}

  std::shared_ptr<const Item> Find(const Key& key) {
    Map forgotten;
    const std::lock_guard lock(mutex_);
    if (const auto it = newer_.find(key); it != newer_.end()) return it->second;
    const auto it = older_.find(key);
    return it == older_.end() ? nullptr : Keep(key, it->second, forgotten);
  }

  std::shared_ptr<const Item> Add(const Key& key, std::shared_ptr<const Item> item) {
    Map forgotten;
    const std::lock_guard lock(mutex_);
    return Keep(key, std::move(item), forgotten);
  }

 private:
  using Map = absl::flat_hash_map<Key, std::shared_ptr<const Item>>;

  // Dropping an item may wait for a device, so the caller does that after it has unlocked.
  std::shared_ptr<const Item> Keep(const Key& key, std::shared_ptr<const Item> item,
                                   Map& forgotten) {
    if (newer_.size() >= half_) forgotten = std::exchange(older_, std::exchange(newer_, {}));
    return newer_[key] = std::move(item);
  }

  const size_t half_;
  std::mutex mutex_;
  Map newer_, older_;
};

}  // namespace crossfuse
