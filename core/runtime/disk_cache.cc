#include "runtime/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "crossfuse/kernel_cache.h"
#include "runtime/log.h"

namespace crossfuse {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestSize = 16;

// FNV-1a, as hexadecimal digits.
std::string Digest(absl::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

std::string Header(absl::string_view key) {
  return absl::StrCat("crossfuse kernel 1\n", key.size(), "\n", key);
}

std::string PathOf(const std::string& directory, absl::string_view key) {
  return absl::StrCat(directory, "/", Digest(key), ".kernel");
}

// Entries are machine code, so a folder that someone else can write to is not used.
bool IsPrivate(const std::string& directory) {
  struct stat status;
  if (directory.empty() || stat(directory.c_str(), &status) != 0) return false;
  if (status.st_uid == geteuid() && !(status.st_mode & S_IWOTH)) return true;
  Log(Topic::kCache, absl::StrCat("not using ", directory, ": other users can write to it"));
  return false;
}

}  // namespace

std::string KernelCacheDirectory() {
  if (const char* chosen = std::getenv("CROSSFUSE_CACHE_DIR")) return chosen;
  const char *caches = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (caches && caches[0] == '/') return absl::StrCat(caches, "/crossfuse");
  return home && home[0] == '/' ? absl::StrCat(home, "/.cache/crossfuse") : "";
}

std::optional<std::string> ReadCacheEntry(const std::string& directory, absl::string_view key) {
  if (!IsPrivate(directory)) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(PathOf(directory, key), std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  absl::string_view rest = entry;
  if (!absl::ConsumePrefix(&rest, Header(key)) || rest.size() < kDigestSize) return std::nullopt;
  const absl::string_view value = rest.substr(kDigestSize);
  if (!absl::StartsWith(rest, Digest(value))) return std::nullopt;
  return std::string(value);
}

void WriteCacheEntry(const std::string& directory, absl::string_view key, absl::string_view value) {
  std::error_code error;
  if (!directory.empty() && fs::create_directories(directory, error)) {
    fs::permissions(directory, fs::perms::owner_all, error);
  }
  if (!IsPrivate(directory)) return;
  const std::string path = PathOf(directory, key);
  const std::string entry = absl::StrCat(Header(key), Digest(value), value);
  std::string draft = path + ".XXXXXX";
  const int file = mkstemp(draft.data());
  bool written = file >= 0 && write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (file >= 0) written &= close(file) == 0;
  if (written && rename(draft.c_str(), path.c_str()) == 0) return;
  if (file >= 0) unlink(draft.c_str());
  Log(Topic::kCache, absl::StrCat("could not write ", path));
}

}  // namespace crossfuse
