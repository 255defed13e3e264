// Finding plugins, loading them, and checking their tables.
#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/fork_guard.h"
#include "runtime/log.h"
#include "runtime/thread_pool.h"

namespace crossfuse {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;

constexpr xf_host kHost = {
    .struct_size = sizeof(xf_host),
    .min_version = 1,
    .max_version = XF_ABI_VERSION,
    .thread_count = ThreadCount,
    .parallel_for = ParallelFor,
    .log = [](const char* message) { Log(Topic::kPlugins, message); },
};

struct Registry {
  std::recursive_mutex mutex;
  std::vector<fs::path> directories;
  std::map<std::string, std::unique_ptr<Plugin>> loaded;  // By name.
};

Registry& GetRegistry() {
  static Registry* const registry = new Registry;
  return *registry;
}

// The file of each plugin that a search finds. The first of a name hides the later ones.
std::map<std::string, std::string> Discover() {
  std::vector<fs::path> directories;
  const char* list = std::getenv("CROSSFUSE_PLUGIN_PATH");
  for (absl::string_view entry : absl::StrSplit(list ? list : "", ':', absl::SkipEmpty())) {
    directories.emplace_back(std::string(entry));
  }
  const Registry& registry = GetRegistry();
  directories.insert(directories.end(), registry.directories.begin(), registry.directories.end());
  std::error_code error;
  if (const fs::path program = fs::read_symlink("/proc/self/exe", error); !error) {
    directories.push_back(program.parent_path().parent_path() / "lib/crossfuse/plugins");
  }
  std::map<std::string, std::string> files;
  for (const auto& [name, plugin] : registry.loaded) files.emplace(name, plugin->path());
  for (const fs::path& directory : directories) {
    for (fs::directory_iterator it(directory, error), end; !error && it != end;
         it.increment(error)) {
      const std::string file = it->path().filename();
      absl::string_view name = file;
      if (absl::ConsumePrefix(&name, "crossfuse_") && absl::ConsumeSuffix(&name, ".so")) {
        files.emplace(name, it->path());
      }
    }
  }
  return files;
}

// A copy of the plugin's table, in which whatever it is too old to have is null.
absl::StatusOr<xf_plugin> ReadTable(void* library) {
  const auto get = reinterpret_cast<xf_get_plugin_fn>(dlsym(library, XF_GET_PLUGIN_SYMBOL));
  if (!get) return Invalid("it is no Crossfuse plugin: it lacks the symbol " XF_GET_PLUGIN_SYMBOL);
  const xf_plugin* theirs = nullptr;
  XF_RETURN_IF_ERROR(CallAbi("it refused to start", get, &kHost, &theirs));
  if (!theirs) return Invalid("it returned no table");
  xf_plugin table{};
  std::memcpy(&table, theirs, std::min<size_t>(theirs->struct_size, sizeof(table)));
  if (table.version < kHost.min_version || table.version > kHost.max_version) {
    return Invalid("it chose ABI version ", table.version, ", and this host speaks ",
                   kHost.min_version, " to ", kHost.max_version);
  }
  if (table.kernel_version < 1) return Invalid("it reads no version of the kernel description");
#define XF_REQUIRE(field) \
  if (!table.field) return Invalid("its table lacks " #field)
  XF_REQUIRE(name);
  XF_REQUIRE(device_count);
  XF_REQUIRE(device_open);
  XF_REQUIRE(device_close);
  XF_REQUIRE(query);
  XF_REQUIRE(alloc);
  XF_REQUIRE(free);
  XF_REQUIRE(copy);
  XF_REQUIRE(select);
  XF_REQUIRE(compile);
  XF_REQUIRE(load);
  XF_REQUIRE(unload);
  XF_REQUIRE(prepare);
  XF_REQUIRE(launch);
  XF_REQUIRE(synchronize);
#undef XF_REQUIRE
  return table;
}

}  // namespace

absl::StatusOr<Plugin*> LoadPlugin(const std::string& path) {
  const std::string context = StrCat("cannot load the plugin ", path);
  std::error_code error;
  const std::string file = fs::canonical(path, error);
  if (error) return absl::NotFoundError(StrCat(context, ": ", error.message()));
  Registry& registry = GetRegistry();
  const std::lock_guard lock(registry.mutex);
  for (const auto& [name, plugin] : registry.loaded) {
    if (plugin->path() == file) return plugin.get();
  }
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return Invalid(context, ": ", dlerror());
  const absl::StatusOr<xf_plugin> table = ReadTable(library);
  if (!table.ok()) return WithContext(table.status(), context);
  std::unique_ptr<Plugin>& plugin = registry.loaded[table->name];
  if (plugin) {
    return absl::AlreadyExistsError(
        StrCat(context, ": ", plugin->path(), " already has the name ", table->name));
  }
  ForkGuard::WaitBeforeOtherHandlers();
  plugin = std::make_unique<Plugin>(*table, file);
  Log(Topic::kPlugins, StrCat("loaded ", table->name, " from ", file));
  return plugin.get();
}

void AddPluginDirectory(const std::string& path) {
  std::error_code error;
  const std::lock_guard lock(GetRegistry().mutex);
  GetRegistry().directories.push_back(fs::absolute(path, error));
}

absl::StatusOr<Plugin*> FindPlugin(absl::string_view name) {
  const std::lock_guard lock(GetRegistry().mutex);
  const auto& loaded = GetRegistry().loaded;
  if (const auto it = loaded.find(std::string(name)); it != loaded.end()) return it->second.get();
  std::vector<std::string> names;
  for (const auto& [found, file] : Discover()) {
    if (found == name) return LoadPlugin(file);
    names.push_back(found);
  }
  return absl::NotFoundError(StrCat(
      "there is no plugin called '", name, "'; ",
      names.empty() ? "none was found" : StrCat("those found are ", absl::StrJoin(names, ", ")),
      ". CROSSFUSE_PLUGIN_PATH adds folders to search"));
}

absl::StatusOr<Device*> FindDevice(absl::string_view id) {
  const size_t colon = id.find(':');
  int index = 0;
  if (colon != id.npos && !absl::SimpleAtoi(id.substr(colon + 1), &index)) {
    return Invalid("'", id, "' is not a device; write PLUGIN:INDEX");
  }
  XF_ASSIGN_OR_RETURN(Plugin* const plugin, FindPlugin(id.substr(0, colon)));
  const absl::StatusOr<std::vector<Device*>> devices = plugin->Devices();
  if (!devices.ok()) return WithContext(devices.status(), StrCat("there is no device ", id));
  std::vector<std::string> ids;
  for (Device* device : *devices) {
    if (device->index() == index) return device;
    ids.push_back(device->id());
  }
  return absl::NotFoundError(
      StrCat("there is no device ", id, "; that plugin has ", absl::StrJoin(ids, ", ")));
}

std::vector<PluginListing> ListPlugins() {
  const std::lock_guard lock(GetRegistry().mutex);
  std::vector<PluginListing> listings;
  for (const auto& [name, file] : Discover()) {
    const absl::StatusOr<Plugin*> plugin = LoadPlugin(file);
    if (plugin.ok() && std::ranges::count(listings, (*plugin)->path(), &PluginListing::path)) {
      continue;  // A file whose name is not its plugin's, which is listed already.
    }
    const auto devices = plugin.ok() ? (*plugin)->Devices() : plugin.status();
    listings.push_back({plugin.ok() ? std::string((*plugin)->name()) : name,
                        plugin.ok() ? (*plugin)->path() : file,
                        devices.value_or(std::vector<Device*>()), devices.status()});
  }
  return listings;
}

std::vector<Device*> Devices() {
  std::vector<Device*> devices;
  for (const PluginListing& listing : ListPlugins()) {
    devices.insert(devices.end(), listing.devices.begin(), listing.devices.end());
  }
  return devices;
}

}  // namespace crossfuse
