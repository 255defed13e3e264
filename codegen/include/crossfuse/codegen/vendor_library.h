// Finding and opening a vendor's shared library at run time, so that a plugin loads without it.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace crossfuse {

// It is never closed.
class VendorLibrary {
 public:
  // A name with no slash is looked for on the loader's path.
  static absl::StatusOr<VendorLibrary> Open(const std::string& path);
  // The first of `names` in the first folder that has one, or else on the loader's path. The error
  // is that of a file that exists and does not load, or lists the names and the folders.
  static absl::StatusOr<VendorLibrary> Find(absl::Span<const std::string> folders,
                                            absl::Span<const char* const> names);

  // Leaves `function` null if the library lacks the symbol.
  template <typename Function>
  bool TryBind(Function& function, const char* symbol) const {
    function = reinterpret_cast<Function>(Address(symbol));
    return function != nullptr;
  }
  // The same, but status() then names the symbol.
  template <typename Function>
  void Bind(Function& function, const char* symbol) {
    if (!TryBind(function, symbol)) missing_ = symbol;
  }
  absl::Status status() const;

  const std::string& path() const { return path_; }
  std::string folder() const;
  // Tells builds of the library apart, where no call reports a patch level.
  std::string Stamp() const;

 private:
  VendorLibrary(void* handle, std::string path) : handle_(handle), path_(std::move(path)) {}
  void* Address(const char* symbol) const;

  void* handle_;
  std::string path_;
  std::string missing_;
};

// A file's name, size and time of last change, which are 0 if there is no such file.
std::string FileStamp(const std::string& path);

// A variable of the environment, or "".
std::string Environment(const char* name);

// Each of `subfolders` in the site-packages folder that holds the plugin, then in those of the
// running program's environment and of $VIRTUAL_ENV.
std::vector<std::string> WheelFolders(absl::Span<const char* const> subfolders);

// Appends lib64 and lib of each root that is an absolute path.
void AddToolkitFolders(absl::Span<const std::string> roots, std::vector<std::string>& folders);

// The path of a library that the process has loaded and whose file name starts so, or "".
std::string LoadedLibrary(absl::string_view prefix);

}  // namespace crossfuse
