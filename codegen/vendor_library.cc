#include "crossfuse/codegen/vendor_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace crossfuse {
namespace {

using absl::StrCat;

std::string Parent(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == path.npos ? "" : path.substr(0, slash);
}

std::string RealPath(const char* path) {
  const std::unique_ptr<char, decltype(&std::free)> real(realpath(path, nullptr), std::free);
  return real ? real.get() : "";
}

// The paths under a folder that match a pattern.
std::vector<std::string> Matches(const std::string& folder, absl::string_view pattern) {
  const std::string escaped =
      absl::StrReplaceAll(folder, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t found = {};
  std::vector<std::string> paths;
  if (glob(StrCat(escaped, "/", pattern).c_str(), 0, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

}  // namespace

absl::StatusOr<VendorLibrary> VendorLibrary::Open(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  link_map* map = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0) {
    return absl::UnavailableError(dlerror());
  }
  return VendorLibrary(handle, RealPath(map->l_name));
}

absl::StatusOr<VendorLibrary> VendorLibrary::Find(absl::Span<const std::string> folders,
                                                  absl::Span<const char* const> names) {
  absl::Status broken;
  for (const std::string& folder : folders) {
    for (const char* name : names) {
      const std::string path = StrCat(folder, "/", name);
      if (access(path.c_str(), F_OK) != 0) continue;
      absl::StatusOr<VendorLibrary> library = Open(path);
      if (library.ok()) return library;
      broken.Update(library.status());
    }
  }
  for (const char* name : names) {
    absl::StatusOr<VendorLibrary> library = Open(name);
    if (library.ok()) return library;
    if (!absl::StartsWith(library.status().message(), StrCat(name, ": cannot open"))) {
      broken.Update(library.status());
    }
  }
  if (!broken.ok()) return broken;
  return absl::UnavailableError(StrCat("there is no ", absl::StrJoin(names, " or "),
                                       " on the loader's path", folders.empty() ? "" : " or in ",
                                       absl::StrJoin(folders, ", ")));
}

void* VendorLibrary::Address(const char* symbol) const { return dlsym(handle_, symbol); }

absl::Status VendorLibrary::status() const {
  if (missing_.empty()) return absl::OkStatus();
  return absl::UnavailableError(StrCat(path_, " has no ", missing_));
}

std::string VendorLibrary::folder() const { return Parent(path_); }

std::string VendorLibrary::Stamp() const {
  struct stat info = {};
  stat(path_.c_str(), &info);
  return StrCat(path_.substr(path_.rfind('/') + 1), " of ", info.st_size, " bytes");
}

std::string FileStamp(const std::string& path) {
  struct stat info = {};
  stat(path.c_str(), &info);
  return StrCat(path.substr(path.rfind('/') + 1), " of ", info.st_size, " bytes from ",
                info.st_mtim.tv_sec, ".", info.st_mtim.tv_nsec);
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> WheelFolders(absl::Span<const char* const> subfolders) {
  std::vector<std::string> folders;
  const auto add_wheels = [&](const std::string& site_packages) {
    for (const char* subfolder : subfolders)
      folders.push_back(StrCat(site_packages, "/", subfolder));
  };
  Dl_info plugin;
  if (dladdr(reinterpret_cast<const void*>(&WheelFolders), &plugin) != 0) {
    for (std::string up = Parent(RealPath(plugin.dli_fname)); !up.empty(); up = Parent(up)) {
      if (absl::EndsWith(up, "-packages")) add_wheels(up);
    }
  }
  for (const std::string& prefix :
       {Parent(Parent(RealPath("/proc/self/exe"))), Environment("VIRTUAL_ENV")}) {
    if (!absl::StartsWith(prefix, "/")) continue;
    for (const std::string& packages : Matches(prefix, "lib/python3*/*-packages")) {
      add_wheels(packages);
    }
  }
  return folders;
}

void AddToolkitFolders(absl::Span<const std::string> roots, std::vector<std::string>& folders) {
  for (const std::string& root : roots) {
    if (!absl::StartsWith(root, "/")) continue;
    folders.push_back(root + "/lib64");
    folders.push_back(root + "/lib");
  }
}

std::string LoadedLibrary(absl::string_view prefix) {
  struct Search {
    absl::string_view prefix;
    std::string found;
  } search = {prefix};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* context) {
        Search& search = *static_cast<Search*>(context);
        const absl::string_view path = info->dlpi_name;
        if (!absl::StartsWith(path.substr(path.rfind('/') + 1), search.prefix)) return 0;
        search.found = std::string(path);
        return 1;
      },
      &search);
  return search.found;
}

}  // namespace crossfuse
