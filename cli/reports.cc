#include "reports.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/lines.h"
#include "crossfuse/internal/planning.h"
#include "json_reader.h"
#include "report_page.h"
#include "roofline.h"

namespace crossfuse::cli {
namespace {

using conformance::DeviceSummary;
using conformance::Outcome;
using conformance::Verdict;
using Json = nlohmann::ordered_json;

// Reports may gain fields. This rises only when one that exists changes its meaning.
constexpr int kFormatVersion = 1;

// Text from a plugin need not be UTF-8.
std::string Dump(Json json) {
  json["version"] = kFormatVersion;
  json["crossfuse_version"] = CROSSFUSE_VERSION;
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Json ToJson(const DeviceSummary& device) {
  return {{"id", device.id},
          {"name", device.name},
          {"target", device.target},
          {"simulated", device.simulated},
          {"plugin", device.plugin_path},
          {"fingerprint", device.fingerprint}};
}

void AddVerdict(const Verdict& verdict, Json& json) {
  json["outcome"] = std::string(Name(verdict.outcome));
  json["message"] = verdict.message;
  json["elements"] = {{"exact", verdict.coverage.exact},
                      {"bounded", verdict.coverage.bounded},
                      {"unconstrained", verdict.coverage.unconstrained}};
}

Json ToJson(const RunReport& report) {
  Json json = {{"name", report.name},
               {"device", ToJson(report.device)},
               {"symbols", report.symbols},
               {"launches", Json::array()}};
  for (const LaunchInfo& launch : report.launches) {
    json["launches"].push_back({{"name", launch.name},
                                {"device_kernels", launch.device_kernels},
                                {"bytes_read", launch.bytes_read},
                                {"bytes_written", launch.bytes_written}});
  }
  if (!report.entry.empty()) json["entry"] = report.entry;
  if (report.first_call_seconds) json["first_call_seconds"] = *report.first_call_seconds;
  if (report.warm_call_seconds) json["warm_call_seconds"] = *report.warm_call_seconds;
  if (report.copy_seconds) json["copy_seconds"] = *report.copy_seconds;
  for (const std::string& kernel : report.counters) json["counters"].push_back(Json::parse(kernel));
  if (report.verdict) AddVerdict(*report.verdict, json);
  return json;
}

Json ToJson(const SavedEntry& entry) {
  const Graph& graph = entry.graph;
  const Json none = Json::array();
  Json json = {{"name", entry.name}, {"inputs", none}, {"outputs", none}, {"symbols", none}};
  for (Value x : absl::MakeSpan(graph.inputs()).first(entry.arguments())) {
    json["inputs"].push_back({{"name", graph.node(x).name}, {"type", graph.Describe(x)}});
  }
  for (Value x : absl::MakeSpan(graph.outputs()).first(entry.results)) {
    json["outputs"].push_back({{"type", graph.Describe(x)}});
  }
  for (size_t i = 0; i < entry.example.size(); ++i) {
    const auto& [name, symbol] = graph.symbols()[i];
    json["symbols"].push_back({{"name", name},
                               {"min", symbol.min()},
                               {"max", symbol.max() == kNoUpperBound ? Json() : Json(symbol.max())},
                               {"example", entry.example[i]}});
  }
  return json;
}

Json ToJson(const SavedTensor& tensor) {
  const Tensor& value = tensor.value;
  return {{"name", tensor.name},
          {"dtype", std::string(Name(value.dtype))},
          {"sizes", std::vector(value.sizes.begin(), value.sizes.end())},
          {"bytes", value.span_bytes()},
          {"state", tensor.is_state},
          {"packed", tensor.packing.panel != 0}};
}

Json ToJson(const SavedTarget& target) {
  size_t bytes = 0;
  for (const SavedKernel& kernel : target.kernels) bytes += kernel.artifact.size();
  return {{"plugin", target.plugin},
          {"target", target.target},
          {"build", target.compiler},
          {"kernels", target.kernels.size()},
          {"artifact_bytes", bytes}};
}

template <typename T>
Json ListOf(const std::vector<T>& all) {
  Json list = Json::array();
  for (const T& each : all) list.push_back(ToJson(each));
  return list;
}

std::string Page(absl::string_view page, const std::vector<std::string>& reports) {
  // JSON has '<' only in strings, and without one nothing can end the script that holds it.
  const std::string data =
      absl::StrReplaceAll(absl::StrJoin(reports, ","), {{"<", "\\u003c"}, {kByteOrderMark, ""}});
  return absl::StrReplaceAll(page, {{"REPORTS", absl::StrCat("[", data, "]")}});
}

}  // namespace

// XML cannot hold most control characters at all, so whatever is not plain ASCII is spelled out.
std::string Xml(absl::string_view text) {
  std::string out;
  for (const unsigned char c : text) {
    if (c == '<' || c == '>' || c == '&' || c == '"' || c == '\n') {
      absl::StrAppendFormat(&out, "&#%d;", c);
    } else if (c < ' ' || c > '~') {
      absl::StrAppendFormat(&out, "\\x%02x", c);
    } else {
      out += static_cast<char>(c);
    }
  }
  return out;
}

std::string DevicesJson(const std::vector<PluginListing>& plugins) {
  Json list = Json::array();
  for (const PluginListing& plugin : plugins) {
    Json entry = {{"name", plugin.name}, {"path", plugin.path}, {"devices", Json::array()}};
    for (const Device* device : plugin.devices) {
      entry["devices"].push_back(ToJson(conformance::Summarize(*device)));
    }
    if (!plugin.problem.ok()) entry["problem"] = std::string(plugin.problem.message());
    list.push_back(entry);
  }
  return Dump({{"plugins", list}});
}

int64_t RunReport::bytes_moved() const {
  int64_t bytes = 0;
  for (const LaunchInfo& launch : launches) bytes += launch.bytes_read + launch.bytes_written;
  return bytes;
}

std::string RunJson(const RunReport& report) { return Dump(ToJson(report)); }

std::string BenchJson(const std::vector<RunReport>& reports) {
  return Dump({{"runs", ListOf(reports)}});
}

std::string ModelJson(const ModelContents& model) {
  return Dump({{"entries", ListOf(model.entries)},
               {"tensors", ListOf(model.tensors)},
               {"targets", ListOf(model.targets)}});
}

std::string TargetJson(const SavedTarget& target) { return Dump(ToJson(target)); }

std::string RooflineJson(const Roofline& roofline) {
  Json json = {{"device", ToJson(roofline.device)},
               {"bytes_per_second", roofline.bytes_per_second},
               {"operations_per_second", Json::object()},
               {"kernels", Json::array()}};
  for (const auto& [dtype, rate] : roofline.operations_per_second) {
    json["operations_per_second"][std::string(Name(dtype))] = rate;
  }
  for (const KernelSpeed& kernel : roofline.kernels) {
    json["kernels"].push_back({{"graph", kernel.graph},
                               {"name", kernel.name},
                               {"launches", kernel.launches},
                               {"contraction", kernel.contraction},
                               {"type", std::string(Name(kernel.bound.dtype))},
                               {"bytes", kernel.bound.bytes},
                               {"operations", kernel.bound.operations},
                               {"bound", kernel.bound.limit()},
                               {"seconds", kernel.seconds},
                               {"least_seconds", kernel.bound.least_seconds()},
                               {"lost_seconds", kernel.lost_seconds()},
                               {"description", kernel.description}});
  }
  return Dump(json);
}

std::string RooflineHtml(const std::string& json) { return Page(kRooflinePage, {json}); }

std::string CacheJson(const CacheReport& report) {
  return Dump({{"directory", report.directory},
               {"kernels", report.kernels},
               {"choices", report.choices},
               {"bytes", report.bytes},
               {"limit_bytes", report.limit_bytes},
               {"cleared", report.cleared}});
}

std::string ExplainJson(const Explanation& plan) {
  Json json = {{"bytes_moved", plan.bytes_moved},
               {"least_bytes", plan.least_bytes},
               {"launches", Json::array()}};
  for (const PlannedLaunch& launch : plan.launches) {
    std::vector<int> nodes;
    for (const Value x : launch.nodes) nodes.push_back(x.id);
    json["launches"].push_back({{"name", launch.info.name},
                                {"bytes_read", launch.info.bytes_read},
                                {"bytes_written", launch.info.bytes_written},
                                {"nodes", nodes},
                                {"boundary", launch.boundary},
                                {"kernel", ToString(launch.kernel)}});
  }
  return Dump(json);
}

std::string CompileJson(const std::string& target, const std::vector<CompiledLaunch>& launches) {
  Json json = {{"target", target}, {"launches", Json::array()}};
  for (const auto& [name, kernel] : launches) {
    json["launches"].push_back({{"name", name},
                                {"artifact_bytes", kernel.artifact.size()},
                                {"report", kernel.report},
                                {"source", kernel.source}});
  }
  return Dump(json);
}

Totals Count(const std::vector<CaseResult>& results) {
  Totals totals;
  for (const CaseResult& result : results) {
    const Verdict& verdict = result.verdict;
    ++(verdict.outcome == Outcome::kPass ? totals.passed
       : IsFailure(verdict.outcome)      ? totals.failed
                                         : totals.skipped);
    totals.unjudged += IsUnjudged(verdict.outcome);
    totals.coverage += verdict.coverage;
  }
  return totals;
}

std::string ResultsJson(const DeviceSummary& device, const std::vector<CaseResult>& results) {
  const Totals totals = Count(results);
  Json json = {{"device", ToJson(device)},
               {"passed", totals.passed},
               {"failed", totals.failed},
               {"skipped", totals.skipped},
               {"cases", Json::array()}};
  for (const auto& [name, about, source, rerun, verdict, text, code] : results) {
    Json entry = {{"name", name}};
    AddVerdict(verdict, entry);
    entry["launches"] = verdict.launches;
    entry["seconds"] = verdict.seconds;
    if (!about.empty()) entry["about"] = about;
    if (!source.empty()) entry["source"] = source;
    if (!text.empty()) entry["text"] = text;
    if (!code.empty()) entry["code"] = code;
    if (IsFailure(verdict.outcome)) entry["rerun"] = rerun;
    json["cases"].push_back(std::move(entry));
  }
  return Dump(std::move(json));
}

std::string ResultsJUnit(const DeviceSummary& device, const std::vector<CaseResult>& results) {
  const Totals totals = Count(results);
  const std::string suite = Xml(absl::StrCat(device.id, device.simulated ? " (simulated)" : ""));
  std::string out = absl::StrFormat(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
      "<testsuite name=\"%s\" tests=\"%d\" failures=\"%d\" errors=\"%d\" skipped=\"%d\">\n",
      suite, results.size(), totals.failed - totals.unjudged, totals.unjudged, totals.skipped);
  for (const auto& [name, about, source, rerun, verdict, text, code] : results) {
    absl::StrAppendFormat(&out, R"(  <testcase classname="%s" name="%s" time="%.3f">)", suite,
                          Xml(name), verdict.seconds);
    if (IsFailure(verdict.outcome)) {
      const char* const tag = IsUnjudged(verdict.outcome) ? "error" : "failure";
      absl::StrAppendFormat(&out, R"(<%s type="%s" message="%s">%s</%s>)", tag,
                            Name(verdict.outcome), Xml(verdict.message), Xml(rerun), tag);
    } else if (verdict.outcome != Outcome::kPass) {
      absl::StrAppendFormat(&out, R"(<skipped message="%s: %s"/>)", Name(verdict.outcome),
                            Xml(verdict.message));
    }
    out += "</testcase>\n";
  }
  return out + "</testsuite>\n";
}

absl::Status CheckResultsJson(absl::string_view json) {
  // The fields that the page needs.
  std::optional<int64_t> version;
  bool id = false, simulated = false, list = false;
  int64_t cases = 0, names = 0, outcomes = 0;
  const absl::Status status = VisitJson(json, [&](JsonPath path, const JsonValue& value) {
    if (path.empty() && !std::holds_alternative<JsonObject>(value)) {
      return Invalid("it is not an object");
    }
    const bool text = std::holds_alternative<absl::string_view>(value);
    if (path.size() == 1 && path[0] == "version" && std::holds_alternative<int64_t>(value)) {
      version = std::get<int64_t>(value);
    } else if (path.size() == 2 && path[0] == "device") {
      id |= text && path[1] == "id";
      simulated |= std::holds_alternative<bool>(value) && path[1] == "simulated";
    } else if (!path.empty() && path[0] == "cases") {
      list |= path.size() == 1 && std::holds_alternative<JsonArray>(value);
      cases += path.size() == 2;
      names += path.size() == 3 && text && path[2] == "name";
      outcomes += path.size() == 3 && text && path[2] == "outcome";
    }
    return absl::OkStatus();
  });
  XF_RETURN_IF_ERROR(WithContext(status, "it is not a conformance report"));
  if (version > kFormatVersion) {
    return Invalid("it is in version ", *version, " of the format, which needs a later Crossfuse");
  }
  if (version && id && simulated && list && names == cases && outcomes == cases) {
    return absl::OkStatus();
  }
  return Invalid(
      "it is not a conformance report: it needs a version, a device, and cases that each have a "
      "name and an outcome");
}

std::string ResultsHtml(const std::vector<std::string>& reports) {
  return Page(kReportPage, reports);
}

}  // namespace crossfuse::cli
