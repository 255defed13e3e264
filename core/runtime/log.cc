#include "runtime/log.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace crossfuse {
namespace {

constexpr absl::string_view kNames[] = {"graph", "kernels", "source", "cache", "plugins", "tuning"};

unsigned ReadTopics() {
  const char* list = std::getenv("CROSSFUSE_LOG");
  unsigned topics = 0;
  for (absl::string_view entry : absl::StrSplit(list ? list : "", ',', absl::SkipEmpty())) {
    const size_t position = std::ranges::find(kNames, entry) - std::begin(kNames);
    if (entry == "all") return ~0u;
    if (position == std::size(kNames)) {
      Warn(absl::StrCat("CROSSFUSE_LOG has no topic '", entry, "'; it has all, ",
                        absl::StrJoin(kNames, ", ")));
    }
    topics |= 1u << position;
  }
  return topics;
}

}  // namespace

void Warn(absl::string_view message) {
  std::fputs(absl::StrCat("crossfuse: ", message, "\n").c_str(), stderr);
}

bool IsLogged(Topic topic) {
  static const unsigned kTopics = ReadTopics();
  return kTopics >> static_cast<int>(topic) & 1;
}

void Log(Topic topic, absl::string_view message) {
  if (!IsLogged(topic)) return;
  const std::string text =
      absl::StrCat("crossfuse ", kNames[static_cast<int>(topic)], ": ", message, "\n");
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace crossfuse
