#include "counters.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "files.h"

namespace crossfuse::cli {
namespace {

using Json = nlohmann::json;

constexpr char kVariable[] = "CROSSFUSE_SIMULATE_PROFILE";
constexpr int kVersion = 1;
constexpr char kRow[] = "%9s %9s %9s %9s %6s %9s %9s %12s %9s %6s %9s  %s\n";

std::string Percent(int64_t part, int64_t whole) {
  return whole == 0 ? "-" : absl::StrCat(100 * part / whole, "%");
}

}  // namespace

absl::StatusOr<std::unique_ptr<CounterFile>> CounterFile::Create() {
  const char* const folder = std::getenv("TMPDIR");
  std::string path = absl::StrCat(folder && *folder ? folder : "/tmp", "/crossfuse_XXXXXX");
  const int file = mkstemp(path.data());
  if (file < 0) return Invalid("cannot make ", path, ": ", std::strerror(errno));
  close(file);
  setenv(kVariable, path.c_str(), 1);
  return std::unique_ptr<CounterFile>(new CounterFile(std::move(path)));
}

CounterFile::~CounterFile() {
  unsetenv(kVariable);
  unlink(path_.c_str());
}

absl::StatusOr<std::vector<std::string>> CounterFile::Take() {
  XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path_));
  std::vector<std::string> records = absl::StrSplit(file.bytes, '\n', absl::SkipEmpty());
  if (truncate(path_.c_str(), 0) == 0) return records;
  return Invalid("cannot empty ", path_, ": ", std::strerror(errno));
}

void PrintCounterHeading() {
  absl::PrintF("nothing is timed: these are the simulator's counts for each device kernel\n");
  absl::PrintF(kRow, "read", "written", "sectors", "efficient", "width", "conflicts", "in flight",
               "instructions", "registers", "spills", "occupancy", "graph");
}

absl::Status PrintCounters(const std::string& record, absl::string_view label) {
  try {
    const Json kernel = Json::parse(record);
    if (kernel.at("version") != kVersion) {
      return Invalid("the simulator's counters are of version ", kernel.at("version").dump(),
                     ", and this command reads version ", kVersion);
    }
    const auto count = [](const Json& in, const char* key) { return in.at(key).get<int64_t>(); };
    const auto text = [&](const char* key) { return absl::StrCat(count(kernel, key)); };
    const Json &read = kernel.at("read"), &written = kernel.at("written");
    const int64_t sectors = count(read, "sectors") + count(written, "sectors");
    std::map<std::string, int64_t> bytes_by_width = {{"-", 0}};
    for (const Json* side : {&read, &written}) {
      for (const auto& [width, bytes] : side->at("bytes_by_width").items()) {
        bytes_by_width[width + " B"] += bytes.get<int64_t>();
      }
    }
    absl::PrintF(
        kRow, FormatBytes(count(read, "traffic_bytes")),
        FormatBytes(count(written, "traffic_bytes")), absl::StrCat(sectors),
        Percent(count(read, "efficient_sectors") + count(written, "efficient_sectors"), sectors),
        std::ranges::max_element(bytes_by_width, {}, [](const auto& x) { return x.second; })->first,
        text("bank_conflicts"), FormatBytes(count(kernel, "bytes_in_flight_per_sm")),
        text("instructions"), text("registers"), text("stack_bytes"),
        text("occupancy_percent") + "%", label);
    return absl::OkStatus();
  } catch (const Json::exception& error) {
    return Invalid("the simulator's counters cannot be read: ", error.what());
  }
}

}  // namespace crossfuse::cli
