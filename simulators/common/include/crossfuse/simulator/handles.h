// The objects behind one kind of a vendor's handles. Their user holds a lock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::simulator {

inline uintptr_t NextHandle() {
  static uintptr_t next = 0x1000;
  return next += 16;
}

// A handle is a number that is never used again, for any kind, so a stale or misplaced one fails
// with `code`. Queued work can share an object, and so outlive its handle.
template <typename Handle, typename Object>
class Handles {
 public:
  Handles(int code, const char* kind) : code_(code), kind_(kind) {}

  Handle Add(Object object) { return AddShared(std::make_shared<Object>(std::move(object))); }
  Handle AddShared(std::shared_ptr<Object> object) {
    const auto handle = reinterpret_cast<Handle>(NextHandle());
    objects_.emplace(handle, std::move(object));
    return handle;
  }
  const std::shared_ptr<Object>& Share(Handle handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) Fail(code_, "%p is not a live %s", handle, kind_);
    return found->second;
  }
  Object& operator[](Handle handle) const { return *Share(handle); }
  void Remove(Handle handle) {
    Share(handle);
    objects_.erase(handle);
  }
  template <typename Predicate>
  void RemoveIf(Predicate matches) {
    std::erase_if(objects_, [&](const auto& entry) { return matches(*entry.second); });
  }

  auto begin() const { return objects_.begin(); }
  auto end() const { return objects_.end(); }

 private:
  int code_;
  const char* kind_;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace crossfuse::simulator
