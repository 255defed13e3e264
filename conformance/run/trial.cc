#include <algorithm>
#include <chrono>

#include "absl/strings/str_join.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/reference_parts.h"
#include "judge/bounds.h"
#include "run/abi.h"
#include "run/fenced_host.h"
#include "run/general.h"

namespace crossfuse::conformance {
namespace {

using absl::StrCat;
using reference::RowMajor;

// One is a NaN in every float type and one is not, so an element that is never written cannot pass.
constexpr uint8_t kPoisons[] = {0xFF, 0x5A};

absl::Status CheckLayout(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype != expected.dtype || actual.sizes != expected.sizes ||
      actual.strides.size() != actual.sizes.size()) {
    return Wrong("it is ", Name(actual.dtype), List(actual.sizes), ", not ", Name(expected.dtype),
                 List(expected.sizes));
  }
  for (int d = 0; d < actual.rank() && actual.numel() > 0; ++d) {
    if (actual.sizes[d] > 1 && actual.strides[d] != expected.strides[d]) {
      return Wrong("its strides are ", List(actual.strides), ", not ", List(expected.strides));
    }
  }
  return absl::OkStatus();
}

// One run of a program, and the checks on what it left in memory.
class Trial {
 public:
  Trial(const Program& program, const CaseArguments& arguments, uint8_t poison)
      : program_(program), arguments_(arguments), host_(*program.device(), poison) {}

  absl::Status Run() {
    for (const Tensor& input : arguments_.inputs) {
      XF_ASSIGN_OR_RETURN(inputs_.emplace_back(), host_.Place(input));
    }
    Arguments placed = arguments_.View();
    placed.inputs = inputs_;
    XF_ASSIGN_OR_RETURN(outputs_, program_.Run(placed, &host_));
    return absl::OkStatus();
  }

  absl::Status CheckFences() const { return host_.CheckFences(); }

  absl::Status Check(const GraphBounds& bounds) {
    XF_RETURN_IF_ERROR(CheckFences());
    const Graph& graph = program_.graph();
    if (outputs_.size() != bounds.outputs.size()) {
      return Wrong("got ", outputs_.size(), " outputs, not ", bounds.outputs.size());
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      XF_RETURN_IF_ERROR(
          WithContext(CheckOutput(outputs_[i], bounds.outputs[i]), StrCat("output ", i)));
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Bounds* update = nullptr;
      for (size_t k = 0; k < graph.updates().size(); ++k) {
        if (graph.updates()[k].input == graph.inputs()[i]) update = &bounds.updates[k];
      }
      XF_RETURN_IF_ERROR(WithContext(CheckInput(i, update), StrCat("input ", i)));
    }
    return absl::OkStatus();
  }

  int launches() const { return static_cast<int>(host_.launches().size()); }
  const Coverage& coverage() const { return coverage_; }
  const std::vector<Tensor>& results() const { return results_; }

 private:
  absl::Status CheckResult(const Tensor& on_host, const Bounds& bounds) {
    XF_ASSIGN_OR_RETURN(results_.emplace_back(), RowMajor(on_host));
    return CheckElements(results_.back(), bounds, coverage_);
  }

  absl::Status CheckOutput(const Tensor& output, const Bounds& bounds) {
    XF_RETURN_IF_ERROR(CheckLayout(output, bounds.value));
    if (output.numel() == 0) return absl::OkStatus();
    if (bounds.input >= 0) {
      // Its elements are checked with the input's.
      const int64_t distance = bounds.value.offset - arguments_.inputs[bounds.input].offset;
      const Tensor& input = inputs_[bounds.input];
      if (output.base == input.base && output.offset == input.offset + distance) {
        return absl::OkStatus();
      }
      return Wrong("it should be a view of input ", bounds.input);
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (output.base == inputs_[i].base) return Wrong("it shares the memory of input ", i);
    }
    XF_ASSIGN_OR_RETURN(const Tensor on_host, Download(output));
    return CheckResult(on_host, bounds);
  }

  absl::Status CheckInput(size_t i, const Bounds* update) {
    const Tensor& before = arguments_.inputs[i];
    if (before.numel() == 0) return absl::OkStatus();
    const int64_t bytes = before.offset + before.span_bytes();
    XF_ASSIGN_OR_RETURN(Tensor memory, Download(BytesOf(inputs_[i], -before.offset, bytes)));
    if (update != nullptr) {
      Tensor after = before;
      after.base = memory.data();
      XF_ASSIGN_OR_RETURN(const Tensor copy, after.CopyTo(nullptr));
      XF_RETURN_IF_ERROR(CheckResult(copy, *update));
      // With the old elements back, only a write between them can differ.
      reference::Copy(before, after);
    }
    if (SameBytes(memory, BytesOf(before, -before.offset, bytes))) return absl::OkStatus();
    return Wrong(update != nullptr ? "the memory between its elements changed" : "it was changed");
  }

  const Program& program_;
  const CaseArguments& arguments_;
  FencedHost host_;
  std::vector<Tensor> inputs_, outputs_, results_;
  Coverage coverage_;
};

// Scatters may combine in any order unless they are asked not to, and keep any replacement.
bool MustRepeat(const Case& c) {
  for (int id = 0; id < c.graph.size(); ++id) {
    if (c.graph.node(id).kind == NodeKind::kScatter) return c.deterministic;
  }
  return true;
}

absl::Status ExpectFault(const Program& program, const CaseArguments& arguments) {
  for (const uint8_t poison : kPoisons) {
    Trial trial(program, arguments, poison);
    const absl::Status status = trial.Run();
    if (status.ok()) return Wrong("a bad index or a division by zero went unreported");
    if (!absl::IsOutOfRange(status)) return status;
    XF_RETURN_IF_ERROR(WithContext(program.device()->Synchronize(), "the fault was not cleared"));
    XF_RETURN_IF_ERROR(trial.CheckFences());
  }
  return absl::OkStatus();
}

absl::Status ExpectResults(const Case& c, const Program& program, const CaseArguments& arguments,
                           const GraphBounds& bounds, Verdict& verdict) {
  Trial first(program, arguments, kPoisons[0]), second(program, arguments, kPoisons[1]);
  XF_RETURN_IF_ERROR(first.Run());
  verdict.launches = std::max(verdict.launches, first.launches());
  XF_RETURN_IF_ERROR(first.Check(bounds));
  XF_RETURN_IF_ERROR(WithContext(second.Run(), "second run"));
  XF_RETURN_IF_ERROR(WithContext(second.Check(bounds), "second run"));
  if (MustRepeat(c) && !std::ranges::equal(first.results(), second.results(), SameBytes)) {
    return Wrong("two runs on the same inputs gave different results");
  }
  if (c.max_launches && first.launches() > *c.max_launches) {
    return Wrong("it took ", first.launches(), " launches, and at most ", *c.max_launches,
                 " are allowed");
  }
  verdict.coverage += first.coverage();
  return absl::OkStatus();
}

// Sets the verdict's outcome to what an error would mean at each point.
absl::Status JudgeRound(const Case& c, const Round& round, const Program& program,
                        Verdict& verdict) {
  verdict.outcome = Outcome::kInvalid;
  XF_ASSIGN_OR_RETURN(const CaseArguments arguments, MakeArguments(c, round));
  const absl::StatusOr<GraphBounds> bounds = ComputeBounds(c.graph, arguments);
  if (c.expect_fault && bounds.ok()) return Invalid("the reference meets no fault");
  if (!c.expect_fault || !absl::IsOutOfRange(bounds.status())) XF_RETURN_IF_ERROR(bounds.status());
  verdict.outcome = Outcome::kFail;
  if (!c.abi_check.empty()) return CheckAbi(c.abi_check, c.graph, arguments, *program.device());
  if (c.expect_fault) return ExpectFault(program, arguments);
  return ExpectResults(c, program, arguments, *bounds, verdict);
}

absl::Status JudgeRounds(const Case& c, const Program& program, Verdict& verdict) {
  for (const Round& round : c.rounds) {
    const absl::Status status = JudgeRound(c, round, program, verdict);
    if (c.rounds.size() == 1) return status;
    XF_RETURN_IF_ERROR(
        WithContext(status, StrCat("with ", absl::StrJoin(round, " ", absl::PairFormatter("=")))));
  }
  return absl::OkStatus();
}

absl::Status JudgeCase(const Case& c, Device& device, bool general, Verdict& verdict) {
  verdict.outcome = Outcome::kFail;
  std::vector<std::unique_ptr<Program>> programs;
  if (general && !c.graph.symbols().empty()) {
    XF_ASSIGN_OR_RETURN(programs, GeneralPrograms(c, device));
  }
  if (programs.empty()) {
    XF_ASSIGN_OR_RETURN(
        const std::unique_ptr<Program> program,
        Program::Create(c.graph, &device, {.numerics = {.deterministic = c.deterministic}}));
    return JudgeRounds(c, *program, verdict);
  }
  Case unlimited = c;
  unlimited.max_launches.reset();
  for (const auto& program : programs)
    XF_RETURN_IF_ERROR(JudgeRounds(unlimited, *program, verdict));
  return absl::OkStatus();
}

}  // namespace

absl::string_view Name(Outcome outcome) {
  constexpr absl::string_view kNames[] = {"pass",
                                          "fail",
                                          "crash",
                                          "timeout",
                                          "invalid",
                                          "unsupported",
                                          "expected failure",
                                          "unexpected pass",
                                          "out of memory"};
  return kNames[static_cast<int>(outcome)];
}

bool IsFailure(Outcome outcome) {
  return outcome != Outcome::kPass && outcome != Outcome::kUnsupported &&
         outcome != Outcome::kExpectedFailure;
}

bool IsUnjudged(Outcome outcome) {
  return outcome == Outcome::kInvalid || outcome == Outcome::kOutOfMemory;
}

absl::StatusOr<CompiledKernel> LaunchCompiler::Compile(const PlannedLaunch& launch) {
  const std::string kernel = Serialize(launch.kernel);
  XF_ASSIGN_OR_RETURN(const std::string variant,
                      plugin_->Select(target_, kernel, launch.symbols, launch.alignments));
  if (const auto known = done_.find({kernel, variant}); known != done_.end()) return known->second;
  XF_ASSIGN_OR_RETURN(const CompiledKernel compiled,
                      plugin_->Compile(target_, kernel, variant, /*with_source=*/true));
  return done_[{kernel, variant}] = compiled;
}

Verdict Judge(const Case& c, Device& device, bool general) {
  const auto start = std::chrono::steady_clock::now();
  Verdict verdict;
  const absl::Status status = JudgeCase(c, device, general, verdict);
  if (status.ok()) verdict.outcome = Outcome::kPass;
  if (absl::IsResourceExhausted(status)) verdict.outcome = Outcome::kOutOfMemory;
  verdict.message = std::string(status.message());
  verdict.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return verdict;
}

}  // namespace crossfuse::conformance
