#include "files.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "input_files.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;

absl::Status InFile(const std::string& path, const absl::Status& status) {
  return status.ok() ? status : Invalid(path, ":", status.message());
}

absl::StatusOr<std::vector<Case>> ParseFile(const std::string& path, absl::string_view text) {
  auto cases = conformance::ParseCases(text, std::filesystem::path(path).stem().string());
  XF_RETURN_IF_ERROR(InFile(path, cases.status()));
  return cases;
}

absl::Status NotGiven(absl::Span<const std::string> names) {
  constexpr size_t kMostNames = 10;
  return Invalid("no --input gives ", absl::StrJoin(names.subspan(0, kMostNames), ", "),
                 names.size() > kMostNames ? " and others" : "",
                 "; add a file, or ask for random values with --seed or a directive's fill=");
}

}  // namespace

absl::StatusOr<FileContents> ReadFile(const std::string& path, size_t max_mebibytes) {
  const auto cannot = [&] { return Invalid("cannot read ", path, ": ", std::strerror(errno)); };
  const auto too_large = [&] { return Invalid(path, " is larger than ", max_mebibytes, " MiB"); };
  std::FILE* const file = std::fopen(path.c_str(), "rb");
  if (!file) return cannot();
  const absl::Cleanup close = [&] { std::fclose(file); };
  struct stat status = {};
  if (fstat(fileno(file), &status) != 0) return cannot();
  if (const size_t size = status.st_size; S_ISREG(status.st_mode) && size > 0) {
    if (size > max_mebibytes << 20) return too_large();
    void* const pages = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    if (pages == MAP_FAILED) return cannot();
    return FileContents{{static_cast<const char*>(pages), size},
                        std::shared_ptr<void>(pages, [=](void* p) { munmap(p, size); })};
  }
  const auto contents = std::make_shared<std::string>();
  char block[1 << 16];
  while (const size_t count = std::fread(block, 1, sizeof(block), file)) {
    if (contents->size() + count > max_mebibytes << 20) return too_large();
    contents->append(block, count);
  }
  if (std::ferror(file) != 0) return cannot();
  return FileContents{*contents, contents};
}

absl::StatusOr<std::vector<Case>> LoadCases(const std::string& path) {
  XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path));
  return ParseFile(path, file.bytes);
}

absl::Status SetSymbols(const std::vector<std::string>& assignments, Case& c) {
  for (conformance::Round& round : c.rounds) {
    for (const std::string& assignment : assignments) {
      XF_RETURN_IF_ERROR(conformance::ParseSymbolValue(c.graph, assignment, round));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Case> LoadCase(const CaseOptions& options, Purpose purpose) {
  XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(options.file));
  const absl::StatusOr<size_t> count = conformance::CountCases(file.bytes);
  XF_RETURN_IF_ERROR(InFile(options.file, count.status()));
  if (*count != 1) {
    return Invalid(options.file, " holds ", *count,
                   " cases; 'crossfuse conformance FILE' runs them all");
  }
  XF_ASSIGN_OR_RETURN(std::vector<Case> cases, ParseFile(options.file, file.bytes));
  Case& c = cases[0];
  c.seed = options.seed.value_or(c.seed);
  const bool runs = purpose == Purpose::kRun;
  XF_ASSIGN_OR_RETURN(const std::vector<std::string> left_out, LoadInputs(options.inputs, runs, c));
  if (runs && !options.inputs.empty() && !options.seed && !left_out.empty()) {
    return NotGiven(left_out);
  }
  XF_RETURN_IF_ERROR(SetSymbols(options.symbols, c));
  return std::move(c);
}

}  // namespace crossfuse::cli
