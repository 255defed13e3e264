#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "files.h"

namespace crossfuse::cli {
namespace {

struct Compiler {
  const Plugin* plugin;
  std::string target;
};

// Opens a device only if it has to ask one for its target.
absl::StatusOr<Compiler> FindCompiler(const CompileOptions& options) {
  const conformance::RunnerOptions& where = options.runner;
  if (options.target.empty()) {
    XF_ASSIGN_OR_RETURN(const Device* const device, conformance::OpenDevice(where));
    return Compiler{&device->plugin(), device->target()};
  }
  const std::string name =
      where.device.empty() ? "cpu" : where.device.substr(0, where.device.find(':'));
  XF_ASSIGN_OR_RETURN(const Plugin* const plugin,
                      where.plugin.empty() ? FindPlugin(name) : LoadPlugin(where.plugin));
  return Compiler{plugin, options.target};
}

}  // namespace

absl::StatusOr<bool> Compile(const CompileOptions& options) {
  XF_ASSIGN_OR_RETURN(const conformance::Case c, LoadCase(options.source));
  XF_ASSIGN_OR_RETURN(const Compiler compiler, FindCompiler(options));
  const absl::StatusOr<Explanation> plan = Plan(c);
  XF_RETURN_IF_ERROR(WithContext(plan.status(), options.source.file));
  XF_RETURN_IF_ERROR(CreateFolder(options.output));
  std::vector<CompiledLaunch> results;
  for (const PlannedLaunch& launch : plan->launches) {
    const std::string kernel = Serialize(launch.kernel);
    const int number = static_cast<int>(results.size());
    CompiledLaunch& result = results.emplace_back(CompiledLaunch{.name = launch.info.name});
    XF_ASSIGN_OR_RETURN(
        const std::string variant,
        compiler.plugin->Select(compiler.target, kernel, launch.symbols, launch.alignments));
    XF_ASSIGN_OR_RETURN(result.kernel, compiler.plugin->Compile(compiler.target, kernel, variant,
                                                                /*with_source=*/true));
    absl::PrintF("launch %d, %s: compiled to %s, not run\n", number, result.name,
                 FormatBytes(std::ssize(result.kernel.artifact)));
    for (const absl::string_view line :
         absl::StrSplit(result.kernel.report, '\n', absl::SkipEmpty())) {
      absl::PrintF("  %s\n", line);
    }
    if (options.show_source) absl::PrintF("\n%s\n", result.kernel.source);
    if (options.output.empty()) continue;
    const std::string stem = absl::StrCat(options.output, "/launch_", number);
    XF_RETURN_IF_ERROR(WriteFile(stem + ".kernel", kernel));
    XF_RETURN_IF_ERROR(WriteFile(stem + ".source", result.kernel.source));
    XF_RETURN_IF_ERROR(WriteFile(stem + ".bin", result.kernel.artifact));
  }
  if (results.empty()) absl::PrintF("the graph needs no launch\n");
  XF_RETURN_IF_ERROR(WriteFile(options.json, CompileJson(compiler.target, results)));
  return true;
}

}  // namespace crossfuse::cli
