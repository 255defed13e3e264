#include "runtime/executables.h"

#include <sys/stat.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "crossfuse/internal/progress.h"
#include "runtime/abi_call.h"
#include "runtime/disk_cache.h"
#include "runtime/fork_guard.h"
#include "runtime/log.h"
#include "runtime/thread_pool.h"

namespace crossfuse {
namespace {

std::atomic<int64_t> compiled_count, disk_hit_count;

// Finds every executable that some program still uses, and keeps the latest few alive beyond that.
class MemoryCache {
 public:
  static MemoryCache& Get() {
    static MemoryCache* const cache = new MemoryCache;
    return *cache;
  }

  Executable Find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto it = entries_.find(key);
    return it == entries_.end() ? nullptr : it->second.lock();
  }

  void Add(const std::string& key, const Executable& executable) {
    Executable evicted;  // Unloading may wait for the device, so it happens outside the lock.
    const std::lock_guard lock(mutex_);
    entries_[key] = executable;
    recent_.push_back(executable);
    if (recent_.size() > kKeptAlive) {
      evicted = std::move(recent_.front());
      recent_.pop_front();
    }
    if (++added_ % kKeptAlive == 0) {
      absl::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    }
  }

 private:
  static constexpr size_t kKeptAlive = 256;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<xf_executable>> entries_;
  std::deque<Executable> recent_;
  size_t added_ = 0;
};

class Stores {
 public:
  static Stores& Get() {
    static Stores* const stores = new Stores;
    return *stores;
  }

  void Add(std::weak_ptr<const KernelStore> store) {
    const std::lock_guard lock(mutex_);
    std::erase_if(stores_, [](const auto& old) { return old.expired(); });
    stores_.push_back(std::move(store));
  }

  std::vector<std::weak_ptr<const KernelStore>> List() {
    const std::lock_guard lock(mutex_);
    return stores_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const KernelStore>> stores_;
};

std::string RequestKey(const KernelVariant& request) {
  return absl::StrCat(request.variant.size(), "\n", request.variant, request.kernel);
}

absl::StatusOr<Executable> Load(Device& device, const KernelVariant& request,
                                absl::string_view artifact) {
  const xf_plugin& table = device.plugin().table();
  const xf_load_args args{sizeof(args), Bytes(request.kernel), Bytes(request.variant),
                          Bytes(artifact)};
  xf_executable* loaded = nullptr;
  XF_RETURN_IF_ERROR(CallAbi(device.id(), table.load, device.handle(), &args, &loaded));
  return Own(device, loaded);
}

// `find_compiler` may load a vendor's compiler, or fail for the lack of one.
absl::StatusOr<Executable> Obtain(Device& device, const KernelVariant& request,
                                  absl::FunctionRef<absl::StatusOr<std::string>()> find_compiler) {
  const bool with_source = IsLogged(Topic::kSource);
  for (const auto& listed : Stores::Get().List()) {
    const std::shared_ptr<const KernelStore> store = with_source ? nullptr : listed.lock();
    if (const auto artifact = store ? store->Find(device, request) : std::nullopt) {
      if (absl::StatusOr<Executable> loaded = Load(device, request, *artifact); loaded.ok()) {
        return loaded;
      }
    }
  }
  XF_ASSIGN_OR_RETURN(const std::string compiler, find_compiler());
  const std::string directory = KernelCacheDirectory(), key = compiler + RequestKey(request);
  if (const auto artifact =
          with_source ? std::nullopt : ReadCacheEntry(directory, Entry::kKernel, key)) {
    if (absl::StatusOr<Executable> loaded = Load(device, request, *artifact); loaded.ok()) {
      ++disk_hit_count;
      return loaded;
    }
  }
  XF_ASSIGN_OR_RETURN(
      const CompiledKernel compiled,
      device.plugin().Compile(device.target(), request.kernel, request.variant, with_source));
  ++compiled_count;
  Log(Topic::kSource, compiled.source);
  Log(Topic::kCache, absl::StrCat("compiled a kernel for ", device.id(), ": ", request.variant));
  WriteCacheEntry(directory, Entry::kKernel, key, compiled.artifact);
  return Load(device, request, compiled.artifact);
}

}  // namespace

Executable Own(const Device& device, xf_executable* loaded) {
  return Executable(loaded, [unload = device.plugin().table().unload, handle = device.handle()](
                                xf_executable* executable) { unload(handle, executable); });
}

void AddKernelStore(std::weak_ptr<const KernelStore> store) { Stores::Get().Add(std::move(store)); }

KernelCacheStats GetKernelCacheStats() { return {compiled_count, disk_hit_count}; }

absl::StatusOr<std::string> CompilerKey(const Device& device) {
  XF_ASSIGN_OR_RETURN(const std::string fingerprint, device.plugin().Fingerprint());
  struct stat file = {};
  stat(device.plugin().path().c_str(), &file);
  return absl::StrCat(device.plugin().name(), " ", file.st_size, " ", file.st_mtim.tv_sec, ".",
                      file.st_mtim.tv_nsec, "\n", fingerprint, "\n", device.target(), "\n");
}

std::vector<absl::StatusOr<Executable>> GetExecutables(Device& device,
                                                       absl::Span<const KernelVariant> requests) {
  std::vector<absl::StatusOr<Executable>> results(requests.size());
  std::vector<std::string> keys;
  absl::flat_hash_map<std::string, size_t> first_with_key;
  std::vector<size_t> missing;
  for (size_t i = 0; i < requests.size(); ++i) {
    keys.push_back(absl::StrCat(device.id(), "\n", RequestKey(requests[i])));
    if (!first_with_key.emplace(keys[i], i).second) continue;
    results[i] = MemoryCache::Get().Find(keys[i]);
    if (!*results[i]) missing.push_back(i);
  }

  if (!missing.empty()) {
    std::once_flag asked;
    absl::StatusOr<std::string> compiler;
    const auto find_compiler = [&] {
      std::call_once(asked, [&] { compiler = CompilerKey(device); });
      return compiler;
    };
    Progress progress(absl::StrCat("compiling kernels for ", device.id()), missing.size());
    std::atomic<size_t> next = 0;
    auto work = [&] {
      const ForkGuard guard(ForkGuard::Helper{});
      for (size_t n = next++; n < missing.size(); n = next++) {
        const size_t i = missing[n];
        results[i] = Obtain(device, requests[i], find_compiler);
        if (results[i].ok()) MemoryCache::Get().Add(keys[i], *results[i]);
        progress.Step();
      }
    };
    std::vector<std::jthread> helpers(std::min<size_t>(AvailableCores(), missing.size()) - 1);
    try {
      for (std::jthread& helper : helpers) helper = std::jthread(work);
    } catch (const std::system_error&) {
      // The process may have no more threads. Those that did start share the work.
    }
    work();
  }

  for (size_t i = 0; i < keys.size(); ++i) {
    if (const size_t first = first_with_key.at(keys[i]); first != i) results[i] = results[first];
  }
  return results;
}

}  // namespace crossfuse
