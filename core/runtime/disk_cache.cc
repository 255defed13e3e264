#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "runtime/log.h"

namespace crossfuse {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestSize = 16;
constexpr absl::string_view kKindNames[] = {"kernel", "choice"};
constexpr absl::string_view kDraftSuffix = ".XXXXXX";
constexpr int64_t kDefaultLimitMiB = 1024;
// A draft as old as this belongs to a writer that was killed.
constexpr time_t kAbandonedSeconds = 3600;

absl::string_view NameOf(Entry kind) { return kKindNames[static_cast<int>(kind)]; }

std::string Header(Entry kind, absl::string_view key) {
  return absl::StrCat("crossfuse ", NameOf(kind), " 1\n", key.size(), "\n", key);
}

std::string PathOf(const std::string& directory, Entry kind, absl::string_view key) {
  return absl::StrCat(directory, "/", Digest(key), ".", NameOf(kind));
}

// Entries are machine code, so what someone else can write to is not used.
bool IsPrivate(const struct stat& status) {
  return status.st_uid == geteuid() && !(status.st_mode & S_IWOTH);
}

bool IsUsable(const std::string& directory) {
  struct stat status;
  if (directory.empty() || stat(directory.c_str(), &status) != 0) return false;
  if (IsPrivate(status)) return true;
  Log(Topic::kCache, absl::StrCat("not using ", directory, ": other users can write to it"));
  return false;
}

struct CacheFile {
  std::string path;
  Entry kind;
  bool draft;
  int64_t bytes;
  timespec used;
};

// The folder is the user's choice and may hold other things, which must be left alone.
std::optional<CacheFile> Identify(const fs::path& path) {
  const std::string name = path.filename();
  if (name.size() <= kDigestSize ||
      !std::all_of(name.begin(), name.begin() + kDigestSize, absl::ascii_isxdigit)) {
    return std::nullopt;
  }
  for (Entry kind : {Entry::kKernel, Entry::kChoice}) {
    absl::string_view rest = absl::string_view(name).substr(kDigestSize);
    struct stat status;
    if (absl::ConsumePrefix(&rest, absl::StrCat(".", NameOf(kind))) &&
        (rest.empty() || (rest.size() == kDraftSuffix.size() && rest[0] == '.')) &&
        lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
      return CacheFile{path, kind, !rest.empty(), status.st_size, status.st_mtim};
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<CacheFile>> ListFiles(const std::string& directory) {
  std::vector<CacheFile> files;
  std::error_code error;
  for (fs::directory_iterator file(directory, error), end; !error && file != end;
       file.increment(error)) {
    if (std::optional<CacheFile> own = Identify(file->path())) files.push_back(*std::move(own));
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return Invalid("cannot read ", directory, ": ", error.message());
  }
  return files;
}

// Listing a large folder is slow, so it is done at a process's first write, and then each time that
// the process has written a sixteenth of the limit.
void Trim(const std::string& directory, int64_t written) {
  static std::atomic<int64_t> allowance = 0;
  const int64_t limit = KernelCacheLimit();
  const int64_t left = allowance -= written;
  if (left >= 0 && left <= limit / 16) return;
  allowance = limit / 16;
  std::vector<CacheFile> files = ListFiles(directory).value_or(std::vector<CacheFile>());
  std::ranges::sort(files, std::greater(), [](const CacheFile& file) {
    return std::pair(file.used.tv_sec, file.used.tv_nsec);
  });
  int64_t total = 0;
  for (const CacheFile& file : files) {
    if (file.draft ? file.used.tv_sec + kAbandonedSeconds < std::time(nullptr)
                   : (total += file.bytes) > limit - limit / 16) {
      unlink(file.path.c_str());
    }
  }
}

bool WriteAll(int file, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

}  // namespace

// FNV-1a.
std::string Digest(absl::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

std::string KernelCacheDirectory() {
  if (const char* chosen = std::getenv("CROSSFUSE_CACHE_DIR")) return chosen;
  const char *caches = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (caches && caches[0] == '/') return absl::StrCat(caches, "/crossfuse");
  return home && home[0] == '/' ? absl::StrCat(home, "/.cache/crossfuse") : "";
}

int64_t KernelCacheLimit() {
  const char* text = std::getenv("CROSSFUSE_CACHE_MIB");
  if (uint32_t mib = 0; text && absl::SimpleAtoi(text, &mib)) return int64_t{mib} << 20;
  static std::atomic_flag warned;
  if (text && *text && !warned.test_and_set()) {
    Warn(absl::StrCat("CROSSFUSE_CACHE_MIB is '", text, "', which is not a whole number; using ",
                      kDefaultLimitMiB));
  }
  return kDefaultLimitMiB << 20;
}

absl::StatusOr<KernelCacheUsage> MeasureKernelCache(bool clear) {
  XF_ASSIGN_OR_RETURN(const std::vector<CacheFile> files, ListFiles(KernelCacheDirectory()));
  KernelCacheUsage usage;
  for (const CacheFile& file : files) {
    // Another process may have removed it.
    if (clear && unlink(file.path.c_str()) != 0 && errno != ENOENT) {
      return Invalid("cannot remove ", file.path, ": ", std::generic_category().message(errno));
    }
    usage.bytes += file.bytes;
    if (!file.draft) ++(file.kind == Entry::kKernel ? usage.kernels : usage.choices);
  }
  return usage;
}

std::optional<std::string> ReadCacheEntry(const std::string& directory, Entry kind,
                                          absl::string_view key) {
  if (!IsUsable(directory)) return std::nullopt;
  const std::string path = PathOf(directory, kind, key);
  struct stat status;
  if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || !IsPrivate(status)) {
    return std::nullopt;
  }
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  absl::string_view rest = entry;
  if (!absl::ConsumePrefix(&rest, Header(kind, key)) || rest.size() < kDigestSize) {
    return std::nullopt;
  }
  const absl::string_view value = rest.substr(kDigestSize);
  if (!absl::StartsWith(rest, Digest(value))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // A file's time is that of its last use.
  return std::string(value);
}

void WriteCacheEntry(const std::string& directory, Entry kind, absl::string_view key,
                     absl::string_view value) {
  if (directory.empty()) return;
  std::error_code error;
  fs::create_directories((fs::path(directory) / "").parent_path().parent_path(), error);
  mkdir(directory.c_str(), S_IRWXU);
  if (!IsUsable(directory)) return;
  const std::string path = PathOf(directory, kind, key);
  const std::string entry = absl::StrCat(Header(kind, key), Digest(value), value);
  std::string draft = absl::StrCat(path, kDraftSuffix);
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  bool written = file >= 0 && WriteAll(file, entry);
  if (file >= 0) written &= close(file) == 0;
  if (!written || rename(draft.c_str(), path.c_str()) != 0) {
    Log(Topic::kCache,
        absl::StrCat("could not write ", path, ": ", std::generic_category().message(errno)));
    if (file >= 0) unlink(draft.c_str());
  }
  Trim(directory, std::ssize(entry));
}

}  // namespace crossfuse
