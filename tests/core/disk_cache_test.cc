// The cache on disk, and what can happen to its folder.
#include "runtime/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "crossfuse/internal/kernel_cache.h"

namespace crossfuse {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  DiskCache() { setenv("CROSSFUSE_CACHE_DIR", folder.c_str(), 1); }
  ~DiskCache() override {
    setenv("CROSSFUSE_CACHE_DIR", usual_.c_str(), 1);
    unsetenv("CROSSFUSE_CACHE_MIB");
    std::error_code error;
    fs::permissions(folder, fs::perms::owner_all, error);
    fs::remove_all(folder);
  }

  std::optional<std::string> Read(absl::string_view key) const {
    return ReadCacheEntry(folder, Entry::kKernel, key);
  }
  void Write(absl::string_view key, absl::string_view value) const {
    WriteCacheEntry(folder, Entry::kKernel, key, value);
  }
  int Files() const { return static_cast<int>(std::distance(fs::directory_iterator(folder), {})); }
  void Age(std::chrono::hours hours) const {
    for (const auto& file : fs::directory_iterator(folder)) {
      fs::last_write_time(file, file.last_write_time() - hours);
    }
  }

  template <typename Work>
  static pid_t Start(Work work) {
    const pid_t child = fork();
    if (child == 0) _exit(work() ? 0 : 1);
    return child;
  }
  static int Finish(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }
  // Past this size a write fails, and raises a signal that kills unless it is ignored.
  static void LimitFilesTo(rlim_t bytes) {
    const rlimit size = {bytes, bytes}, no_core = {0, 0};
    setrlimit(RLIMIT_FSIZE, &size);
    setrlimit(RLIMIT_CORE, &no_core);
  }

  const std::string folder = absl::StrCat(testing::TempDir(), "crossfuse-cache-", getpid());
  const std::string large = std::string(100'000, 'k');

 private:
  const std::string usual_ = KernelCacheDirectory();
};

TEST_F(DiskCache, KeepsKeysAndKindsApart) {
  EXPECT_EQ(Read("key"), std::nullopt);
  Write("key", "machine code");
  WriteCacheEntry(folder, Entry::kChoice, "key", "variant");
  EXPECT_EQ(Read("key"), "machine code");
  EXPECT_EQ(ReadCacheEntry(folder, Entry::kChoice, "key"), "variant");
  EXPECT_EQ(Read("other"), std::nullopt);
}

TEST_F(DiskCache, IsPrivateToItsUser) {
  Write("key", "machine code");
  const fs::path entry = fs::directory_iterator(folder)->path();
  for (const fs::path& path : {fs::path(folder), entry}) {
    const fs::perms own = fs::status(path).permissions();
    EXPECT_EQ(own & ~fs::perms::owner_all, fs::perms::none) << path;
    fs::permissions(path, fs::perms::all);
    EXPECT_EQ(Read("key"), std::nullopt);
    fs::permissions(path, own);
  }
  EXPECT_EQ(Read("key"), "machine code");
}

TEST_F(DiskCache, NoDamagedOrShortenedEntryIsServed) {
  Write("key", "machine code");
  const fs::path entry = fs::directory_iterator(folder)->path();
  for (int at = 0, size = static_cast<int>(fs::file_size(entry)); at < size; ++at) {
    std::fstream(entry, std::ios::in | std::ios::out).seekp(at).put('!');
    ASSERT_EQ(Read("key"), std::nullopt) << at;
    fs::resize_file(entry, at);
    ASSERT_EQ(Read("key"), std::nullopt) << at;
    Write("key", "machine code");
    ASSERT_EQ(Read("key"), "machine code");
  }
}

TEST_F(DiskCache, AKilledWriterLeavesTheOldEntryAndItsDraftIsSweptUp) {
  Write("key", "old");
  EXPECT_TRUE(WIFSIGNALED(Finish(Start([&] {
    LimitFilesTo(5000);
    Write("key", large);
    return true;
  }))));
  EXPECT_EQ(Read("key"), "old");
  EXPECT_EQ(Files(), 2);
  Age(std::chrono::hours(2));
  setenv("CROSSFUSE_CACHE_MIB", "1", 1);
  Write("key", large);
  EXPECT_EQ(Read("key"), large);
  EXPECT_EQ(Files(), 1);
}

TEST_F(DiskCache, AFullDiskLeavesNothingBehind) {
  EXPECT_EQ(Finish(Start([&] {
              std::signal(SIGXFSZ, SIG_IGN);
              LimitFilesTo(5000);
              Write("key", large);
              return !Read("key") && Files() == 0;
            })),
            0);
}

TEST_F(DiskCache, AFolderThatCannotBeWrittenIsOnlyRead) {
  Write("key", "machine code");
  fs::permissions(folder, fs::perms::owner_read | fs::perms::owner_exec);
  Write("other", "more");
  EXPECT_EQ(Read("key"), "machine code");
  const std::string impossible = fs::directory_iterator(folder)->path() / "below a file";
  WriteCacheEntry(impossible, Entry::kKernel, "key", "machine code");
  EXPECT_EQ(ReadCacheEntry(impossible, Entry::kKernel, "key"), std::nullopt);
}

TEST_F(DiskCache, EightProcessesWriteReadAndEvictAtOnce) {
  setenv("CROSSFUSE_CACHE_MIB", "1", 1);
  std::vector<pid_t> children;
  for (int child = 0; child < 8; ++child) {
    children.push_back(Start([&] {
      for (int i = 0; i < 30; ++i) {
        const std::string key = absl::StrCat((i + child) % 14);
        if (Read(key).value_or(key + large) != key + large) return false;
        Write(key, key + large);
      }
      return true;
    }));
  }
  for (pid_t child : children) EXPECT_EQ(Finish(child), 0);
  EXPECT_GT(MeasureKernelCache()->kernels, 0);
  EXPECT_LE(MeasureKernelCache()->bytes, 1 << 20);
}

TEST_F(DiskCache, EvictsWhatWasUsedLongestAgoAndNothingOfTheUsers) {
  setenv("CROSSFUSE_CACHE_MIB", "1", 1);
  Write("in use", large);
  std::ofstream(folder + "/notes.kernel") << large;
  for (int i = 0; i < 20; ++i) {
    Age(std::chrono::hours(1));
    ASSERT_EQ(Read("in use"), large);
    Write(absl::StrCat(i), large);
    ASSERT_LE(MeasureKernelCache()->bytes, 1 << 20);
  }
  EXPECT_EQ(Read("0"), std::nullopt);
  EXPECT_EQ(Read("18"), large);
  EXPECT_GT(MeasureKernelCache(/*clear=*/true)->kernels, 2);
  EXPECT_EQ(Files(), 1);
}

}  // namespace
}  // namespace crossfuse
