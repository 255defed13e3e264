// The two subcommands that plan a graph's launches and run none: explain and compile.
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device_api/artifact.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/text.h"
#include "files.h"
#include "graph_picture.h"
#include "least_bytes.h"
#include "models.h"
#include "outputs.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;
using conformance::CaseArguments;
using conformance::LaunchCompiler;

struct Plan {
  Case c;
  CaseArguments arguments;
  std::vector<PlannedLaunch> launches;
  std::optional<LaunchCompiler> compiler;
};

// It opens no device.
absl::StatusOr<Plugin*> ChosenPlugin(const conformance::RunnerOptions& where) {
  if (!where.plugin.empty()) return LoadPlugin(where.plugin);
  return FindPlugin(where.device.empty() ? "cpu" : where.device.substr(0, where.device.find(':')));
}

// Opens a device only if it has to ask one for its target.
absl::StatusOr<LaunchCompiler> FindCompiler(const TargetOptions& options) {
  const conformance::RunnerOptions& where = options.runner;
  if (options.target.empty()) {
    XF_ASSIGN_OR_RETURN(const Device* const device, conformance::OpenDevice(where));
    return LaunchCompiler(device->plugin(), device->target());
  }
  XF_ASSIGN_OR_RETURN(const Plugin* const plugin, ChosenPlugin(where));
  return LaunchCompiler(*plugin, options.target);
}

// For the case's first round. Where it is to be compiled, the plan suits that compiler's target.
absl::StatusOr<Plan> MakePlan(const CaseOptions& source, const TargetOptions& target,
                              bool compiles) {
  XF_ASSIGN_OR_RETURN(Case c, LoadCase(source, Purpose::kPlan));
  const absl::StatusOr<CaseArguments> arguments = conformance::LayOutArguments(c, c.rounds[0]);
  XF_RETURN_IF_ERROR(WithContext(arguments.status(), source.file));
  // A build without the CPU plugin can still show what any plugin is able to run.
  const absl::StatusOr<Plugin*> plugin = ChosenPlugin(target.runner);
  if (!target.runner.plugin.empty() || !target.runner.device.empty())
    XF_RETURN_IF_ERROR(plugin.status());
  std::optional<LaunchCompiler> compiler;
  if (compiles) {
    XF_ASSIGN_OR_RETURN(compiler, FindCompiler(target));
  }
  auto launches =
      PlanLaunches(c.graph, arguments->View(), {.numerics = {.deterministic = c.deterministic}},
                   plugin.value_or(nullptr), compiler ? compiler->target() : target.target);
  XF_RETURN_IF_ERROR(WithContext(launches.status(), source.file));
  return Plan{std::move(c), *arguments, *std::move(launches), std::move(compiler)};
}

}  // namespace

absl::StatusOr<bool> Explain(const ExplainOptions& options) {
  if (IsModel(options.source.file)) return ExplainModel(options);
  Outputs outputs({options.source.file, options.target.runner.plugin});
  XF_RETURN_IF_ERROR(outputs.Reserve(options.svg, FileKind::kOther));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(Plan plan,
                      MakePlan(options.source, options.target, options.target.show_source));
  Explanation report{.launches = plan.launches,
                     .least_bytes = LeastBytes(plan.c.graph, plan.arguments)};
  absl::PrintF("%s", PrintGraph(plan.c.graph));
  for (int number = 0; const PlannedLaunch& launch : plan.launches) {
    report.bytes_moved += launch.info.bytes_read + launch.info.bytes_written;
    absl::PrintF("\nlaunch %d, %s: reads %s, writes %s\n", number++, launch.info.name,
                 FormatBytes(launch.info.bytes_read), FormatBytes(launch.info.bytes_written));
    const auto append = [](std::string* out, Value x) { absl::StrAppend(out, "%", x.id); };
    absl::PrintF("computes %s\n", absl::StrJoin(launch.nodes, " ", append));
    if (!launch.boundary.empty()) absl::PrintF("is not fused further: %s\n", launch.boundary);
    absl::PrintF("%s", ToString(launch.kernel));
    if (!plan.compiler) continue;
    XF_ASSIGN_OR_RETURN(const CompiledKernel kernel, plan.compiler->Compile(launch));
    absl::PrintF("\n%s\n", kernel.source);
  }
  absl::PrintF("\n%s, moving %s; the least possible is %s\n",
               Plural(std::ssize(plan.launches), "launch"), FormatBytes(report.bytes_moved),
               FormatBytes(report.least_bytes));
  Outputs::Files files;
  if (!options.svg.empty()) files.emplace_back(options.svg, DrawGraph(plan.c.graph, plan.launches));
  if (!options.json.empty()) files.emplace_back(options.json, ExplainJson(report));
  XF_RETURN_IF_ERROR(outputs.Write(files));
  return true;
}

absl::StatusOr<bool> Compile(const CompileOptions& options) {
  if (IsModel(options.source.file)) {
    XF_ASSIGN_OR_RETURN(const LaunchCompiler compiler, FindCompiler(options.target));
    XF_ASSIGN_OR_RETURN(const Plugin* const plugin, ChosenPlugin(options.target.runner));
    return CompileModel(options, *plugin, compiler.target());
  }
  Outputs outputs({options.source.file, options.target.runner.plugin});
  XF_RETURN_IF_ERROR(outputs.ReserveFolder(options.output));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(Plan plan, MakePlan(options.source, options.target, /*compiles=*/true));
  LaunchCompiler& compiler = *plan.compiler;
  std::vector<CompiledLaunch> results;
  Outputs::Files files;
  for (const PlannedLaunch& launch : plan.launches) {
    XF_ASSIGN_OR_RETURN(const CompiledKernel kernel, compiler.Compile(launch));
    const size_t number = results.size();
    results.push_back({launch.info.name, kernel});
    absl::PrintF("launch %d, %s: compiled to %s, not run\n", number, launch.info.name,
                 FormatBytes(std::ssize(kernel.artifact)));
    for (const absl::string_view line : absl::StrSplit(kernel.report, '\n', absl::SkipEmpty())) {
      absl::PrintF("  %s\n", line);
    }
    if (options.target.show_source) absl::PrintF("\n%s\n", kernel.source);
    if (options.output.empty()) continue;
    const std::string stem = absl::StrCat(options.output, "/launch_", number);
    files.emplace_back(stem + ".kernel", Serialize(launch.kernel));
    files.emplace_back(stem + ".source", kernel.source);
    // The vendor's tools want its own binary, which an artifact of the shared form only contains.
    const auto artifact = plugin::ReadArtifact(kernel.artifact, launch.kernel);
    files.emplace_back(stem + ".bin", artifact.ok() ? artifact->binary : kernel.artifact);
  }
  if (results.empty()) absl::PrintF("the graph needs no launch\n");
  for (const auto& [path, contents] : files) {
    XF_RETURN_IF_ERROR(outputs.Reserve(path, FileKind::kCompiled));
  }
  if (!options.json.empty())
    files.emplace_back(options.json, CompileJson(compiler.target(), results));
  XF_RETURN_IF_ERROR(outputs.Write(files));
  return true;
}

}  // namespace crossfuse::cli
