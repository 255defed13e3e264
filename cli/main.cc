// The crossfuse command. It exits with 0 if all is well, 1 if a device gave a wrong result, and 2
// if it could not do what was asked.
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <functional>
#include <memory>
#include <new>

#include "commands.h"
#include "kit.h"

namespace crossfuse::cli {
namespace {

using Action = std::function<absl::StatusOr<bool>()>;

// Whether all that was printed arrived. A pipe's reader, such as `head`, may leave when it likes.
bool FlushOutput() {
  struct stat output = {};
  return (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) ||
         (fstat(STDOUT_FILENO, &output) == 0 && S_ISFIFO(output.st_mode));
}

// An exception would have to pass through plugins and their threads, which may not survive one.
[[noreturn]] void ExitForLackOfMemory() {
  std::fflush(stdout);
  std::fputs("crossfuse: out of memory\n", stderr);
  _exit(2);
}

class CommandLine {
 public:
  CommandLine() : app_("Crossfuse fuses tensor programs into few, fast kernels.", "crossfuse") {
    app_.set_version_flag("--version", CROSSFUSE_VERSION);
    app_.require_subcommand(0, 1);
    AddDevices();
    AddRun();
    AddBench();
    AddExplain();
    AddCompile();
    AddConformance();
    AddFuzz();
    AddReduce();
    AddCache();
    AddKit();
  }

  int Main(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    if (!action_) {
      std::fputs(app_.help().c_str(), stderr);
      return 2;
    }
    absl::StatusOr<bool> result = action_();
    if (!FlushOutput() && result.ok())
      result = absl::DataLossError("cannot write the standard output");
    if (result.ok()) return *result ? 0 : 1;
    std::fprintf(stderr, "crossfuse: %s\n", std::string(result.status().message()).c_str());
    return 2;
  }

 private:
  // The options that follow belong to this subcommand.
  template <typename Options>
  Options& Add(const char* name, const char* about, absl::StatusOr<bool> (*run)(const Options&)) {
    const auto options = std::make_shared<Options>();
    command_ = app_.add_subcommand(name, about);
    command_->callback([=, this] { action_ = [=] { return run(*options); }; });
    return *options;
  }

  template <typename T>
  CLI::Option* Option(const char* name, T& value, const char* type, const char* help) {
    return command_->add_option(name, value, help)->option_text(type);
  }
  template <typename T>
  void Number(const char* name, T& value, T least, T most, const char* help) {
    command_->add_option(name, value, help)
        ->check(CLI::Range(least, most).description(""))
        ->capture_default_str();
  }

  // An option that would be ignored is refused.
  void Exclude(std::initializer_list<const char*> modes,
               std::initializer_list<const char*> others) {
    for (const char* mode : modes) {
      for (const char* other : others) command_->get_option(mode)->excludes(other);
    }
  }

  void AddJson(std::string& path) { Option("--json", path, "FILE", "Also write a JSON report"); }

  void AddLet(std::vector<std::string>& symbols) {
    Option("--let", symbols, "NAME=VALUE", "A symbol's value")->allow_extra_args(false);
  }

  void AddSource(CaseOptions& o) {
    Option("file", o.file, "FILE", "A graph, a case or a saved model")->required();
    AddLet(o.symbols);
    Option("-i,--input", o.inputs, "[NAME=]FILE", "Inputs from a .npy or safetensors file")
        ->allow_extra_args(false);
    Option("--seed", o.seed, "N", "The inputs' seed, in place of the file's");
  }

  void AddPlugin(std::string& path) {
    Option("--plugin", path, "FILE", "A plugin's shared library");
  }

  void AddDevice(conformance::RunnerOptions& o) {
    Option("-d,--device", o.device, "PLUGIN:INDEX", "The device; cpu:0 unless --plugin is given");
    AddPlugin(o.plugin);
  }

  void AddRunner(conformance::RunnerOptions& o, bool parallel) {
    AddDevice(o);
    Number("--timeout", o.timeout_seconds, 0.01, 1e6, "The seconds that one case may take");
    if (parallel) Number("-j,--jobs", o.jobs, 1, 1024, "How many cases run at once");
    if (parallel) command_->add_flag("--general", o.general, "Use variants that serve all sizes");
  }

  void AddDevices() {
    DevicesOptions& o = Add("devices", "List the devices, and why a plugin has none", Devices);
    AddPlugin(o.plugin);
    AddJson(o.json);
  }

  void AddRun() {
    RunOptions& o = Add("run", "Run a graph, time it, and compare it with the reference", Run);
    AddSource(o.source);
    AddDevice(o.runner);
    Option("--entry", o.entry, "NAME", "A saved model's entry point; by default its first");
    command_->add_flag("--ignore-kernels", o.ignore_kernels, "Run no code of a saved model's");
    Number("--repeat", o.repeat, 1, 1000000, "How many calls to time");
    Option("-o,--output", o.output, "PATH", "Write the results to a .npy, .safetensors or folder");
    AddJson(o.json);
  }

  void AddBench() {
    BenchOptions& o = Add("bench", "Time graphs, or rank kernels against the roofline", Bench);
    Option("files", o.files, "FILE...", "Graphs, cases or saved models; by default some models");
    AddLet(o.symbols);
    AddDevice(o.runner);
    Number("--seconds", o.seconds, 0.0, 3600.0, "How long to time each for");
    Number<int64_t>("--width", o.width, 64, 8192, "The width of the built-in models");
    Option("--html", o.html, "FILE", "Time each kernel, and write a page with the roofline");
    Exclude({"--width"}, {"files"});
    Exclude({"--html"}, {"--seconds"});
    AddJson(o.json);
  }

  void AddTarget(TargetOptions& o) {
    AddDevice(o.runner);
    Option("--target", o.target, "TEXT", "Compile for this target, and open no device");
    command_->add_flag("--source", o.show_source, "Print the generated code");
  }

  void AddExplain() {
    ExplainOptions& o = Add("explain", "Show how a graph is fused, and why", Explain);
    AddSource(o.source);
    AddTarget(o.target);
    Option("--svg", o.svg, "FILE", "Also draw the graph, coloured by launch");
    AddJson(o.json);
  }

  void AddCompile() {
    CompileOptions& o = Add("compile", "Compile a graph's kernels without running them", Compile);
    AddSource(o.source);
    AddTarget(o.target);
    Option("-o,--output", o.output, "FOLDER", "Write each description, source and binary here");
    AddJson(o.json);
  }

  void AddKit() {
    KitOptions& o = Add("kit", "Print where the plugin kit is, or start a plugin", Kit);
    Option("--new", o.name, "NAME", "Make a project for this plugin, in a folder of its name")
        ->check([](const std::string& name) { return name.empty() ? "it needs a name" : ""; });
  }

  void AddCache() {
    CacheOptions& o = Add("cache", "Show or clear the cache of compiled kernels", Cache);
    command_->add_flag("--clear", o.clear, "Remove the kernels");
    AddJson(o.json);
  }

  void AddConformance() {
    ConformanceOptions& o = Add("conformance", "Judge a device on the suite's cases", Conformance);
    Option("files", o.files, "FILE.xf...", "Cases to run in place of the built-in ones");
    AddRunner(o.runner, true);
    command_->add_flag("--quick", o.quick, "Run the smallest tier")
        ->excludes(command_->add_flag("--full", o.full, "Also run the large cases"));
    command_->add_flag("--models", o.models, "Judge whole models, and each of their kernels");
    Option("--save", o.save, "FOLDER", "Write each model's first wrong kernel here")
        ->needs("--models");
    Exclude({"--models"}, {"--quick", "--full"});
    Option("-k,--filter", o.filters, "PATTERN", "Cases whose names contain this; * is any text")
        ->allow_extra_args(false);
    Option("--case", o.names, "NAME", "The case of this name")->allow_extra_args(false);
    Option("--shard", o.shard, "I/N", "Run every Nth case, from the Ith");
    command_->add_flag("--list", o.list, "Print the chosen cases' names, and run nothing")
        ->excludes(command_->add_flag("--print", o.print, "Print their text, and run nothing"));
    Option("--expectations", o.expectations, "FILE", "In place of those beside the plugin");
    AddJson(o.json);
    Option("--junit", o.junit, "FILE", "Also write a JUnit XML report");
    CLI::Option* html = Option("--html", o.html, "FILE", "Also write a page of the results");
    command_->add_flag("--all-code", o.all_code, "Report the generated code of passing cases too");
    Option("--merge", o.merge, "FILE.json...", "Make the page of these reports, and run nothing")
        ->needs(html);
    Exclude({"--list", "--print"}, {"--json", "--junit", "--html"});
    Exclude({"--merge"}, {"files", "--json", "--junit"});
  }

  void AddFuzz() {
    FuzzOptions& o = Add("fuzz", "Judge a device on random graphs, and reduce failures", Fuzz);
    AddRunner(o.runner, true);
    Option("--seed", o.seed, "N", "The first graph's seed; the others count up from it");
    Number<int64_t>("-n,--count", o.count, 1, 1000000000, "How many graphs");
    Number("--max-steps", o.graphs.max_steps, 1, 10000, "The most ops in a graph");
    Number<int64_t>("--max-elements", o.graphs.max_elements, 1, 1 << 28, "The largest tensor");
    Number("--contractions", o.graphs.contractions, 0, 100, "The percentage that have products");
    Number("--attention", o.graphs.attention, 0, 100, "The percentage of those with attention");
    Number("--convolutions", o.graphs.convolutions, 0, 100,
           "The percentage of the rest with convolutions");
    Number("--sorts", o.graphs.sorts, 0, 100, "The percentage of the other graphs that sort");
    Number("--max-failures", o.max_failures, 1, 1000000, "Stop after this many");
    command_->add_flag("--no-reduce", o.no_reduce, "Leave failing graphs as they are");
    command_->add_flag("--print", o.print, "Print the graphs, and run nothing");
    Option("--save", o.save, "FOLDER", "Write graphs here in place of printing them");
    AddJson(o.json);
    Exclude({"--print"}, {"--json"});
  }

  void AddReduce() {
    ReduceOptions& o = Add("reduce", "Shrink a failing case", Reduce);
    AddSource(o.source);
    AddRunner(o.runner, false);
    Option("-o,--output", o.output, "FILE", "Write the result here in place of printing it");
  }

  CLI::App app_;
  CLI::App* command_ = nullptr;
  Action action_;
};

}  // namespace
}  // namespace crossfuse::cli

int main(int argc, char** argv) {
  std::set_new_handler(crossfuse::cli::ExitForLackOfMemory);
  std::signal(SIGXFSZ, SIG_IGN);  // A file that grows past its limit is then an error of the write.
  try {
    return crossfuse::cli::CommandLine().Main(argc, argv);
  } catch (const std::bad_alloc&) {
    crossfuse::cli::ExitForLackOfMemory();
  }
}
