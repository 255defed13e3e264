#include "files.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "crossfuse/device_api/status.h"

namespace crossfuse::cli {
namespace {

constexpr size_t kMaxFileBytes = size_t{64} << 20;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

absl::Status Cannot(absl::string_view verb, const std::string& path) {
  return Invalid("cannot ", verb, " ", path, ": ", std::strerror(errno));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) return Cannot("read", path);
  std::string contents;
  char block[1 << 16];
  while (const size_t count = std::fread(block, 1, sizeof(block), file.get())) {
    contents.append(block, count);
    if (contents.size() > kMaxFileBytes) {
      return Invalid(path, " is larger than ", kMaxFileBytes >> 20, " MiB");
    }
  }
  if (std::ferror(file.get()) != 0) return Cannot("read", path);
  return contents;
}

absl::Status CreateFolder(const std::string& path) {
  std::error_code error;
  if (!path.empty()) std::filesystem::create_directories(path, error);
  return error ? Invalid("cannot create ", path, ": ", error.message()) : absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, absl::string_view contents) {
  if (path.empty()) return absl::OkStatus();
  const File file(std::fopen(path.c_str(), "wb"));
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0) {
    return Cannot("write", path);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<conformance::Case>> LoadCases(const std::string& path) {
  XF_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  auto cases = conformance::ParseCases(text, std::filesystem::path(path).stem().string());
  if (!cases.ok()) return Invalid(path, ":", cases.status().message());
  return cases;
}

absl::StatusOr<conformance::Case> LoadCase(const CaseOptions& options) {
  XF_ASSIGN_OR_RETURN(std::vector<conformance::Case> cases, LoadCases(options.file));
  if (cases.size() != 1) {
    return Invalid(options.file, " holds ", cases.size(),
                   " cases; 'crossfuse conformance FILE' runs them all");
  }
  conformance::Case& c = cases[0];
  c.seed = options.seed.value_or(c.seed);
  for (conformance::Round& round : c.rounds) {
    for (const std::string& assignment : options.symbols) {
      XF_RETURN_IF_ERROR(conformance::ParseSymbolValue(c.graph, assignment, round));
    }
  }
  return std::move(c);
}

}  // namespace crossfuse::cli
