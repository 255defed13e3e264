#include "model/routines.h"

#include <algorithm>
#include <cstring>

#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

using Kind = SavedStep::Kind;
using Tensors = std::vector<Tensor>;

constexpr int kMostNesting = 64;

// How many values the step adds, if it fits its callees. Those are among the first `known`
// routines.
std::optional<size_t> CountResults(const ModelContents& model, const SavedStep& step,
                                   size_t known) {
  const size_t operands = step.operands.size();
  if (step.kind == Kind::kGraph) {
    if (step.callees.size() != 1 || step.callees[0] >= model.entries.size()) return std::nullopt;
    const SavedEntry& entry = model.entries[step.callees[0]];
    const auto exists = [&](uint32_t symbol) { return symbol < entry.graph.symbols().size(); };
    const bool fits = operands == entry.arguments() + step.symbols.size() &&
                      std::ranges::all_of(step.symbols, exists);
    return fits ? std::optional<size_t>(entry.results) : std::nullopt;
  }
  const size_t skipped = step.kind == Kind::kWhile ? 0 : 1;
  if (step.kind > Kind::kRepeat || step.callees.size() != (step.kind == Kind::kRepeat ? 1 : 2) ||
      operands < skipped + step.carried ||
      std::ranges::any_of(
          step.callees,
          [&](uint32_t callee) {
            return callee >= known || model.routines[callee].arguments != operands - skipped;
          })) {
    return std::nullopt;
  }
  const size_t first = model.routines[step.callees.front()].results.size();
  const size_t last = model.routines[step.callees.back()].results.size();
  const bool fits = step.kind == Kind::kCond    ? first == last
                    : step.kind == Kind::kWhile ? first == 1 && last == step.carried
                                                : last >= step.carried;
  return fits ? std::optional(last) : std::nullopt;
}

absl::StatusOr<int64_t> ReadInteger(const Tensor& tensor) {
  if (IsFloat(tensor.dtype) || tensor.numel() != 1) {
    return Invalid("a size or a condition must be one integer or bool");
  }
  XF_ASSIGN_OR_RETURN(const Tensor own, tensor.device ? tensor.CopyTo(nullptr) : tensor);
  Literal number{tensor.dtype};
  std::memcpy(&number.bits, own.data(), ByteSize(tensor.dtype));
  return number.AsInt();
}

// Copies a row-major tensor to its place among `count` like it. The first makes the stack.
absl::Status Stack(const Tensor& x, int64_t place, int64_t count, Tensor& stack) {
  Sizes sizes = x.sizes;
  sizes.insert(sizes.begin(), count);
  if (place == 0) {
    XF_ASSIGN_OR_RETURN(stack, Tensor::Empty(x.dtype, sizes, {}, x.device));
  }
  if (sizes != stack.sizes || x.dtype != stack.dtype || !IsRowMajor(x)) {
    return Invalid("the steps of a scan give results of different sizes");
  }
  const int64_t bytes = x.span_bytes();
  if (bytes == 0) return absl::OkStatus();
  if (x.device) {
    return x.device->Copy(XF_COPY_ON_DEVICE, {stack.base, place * bytes}, {x.base, x.offset},
                          bytes);
  }
  std::memcpy(static_cast<char*>(stack.data()) + place * bytes, x.data(), bytes);
  return absl::OkStatus();
}

class Interpreter {
 public:
  Interpreter(absl::Span<const SavedRoutine> routines, GraphRunner run_graph)
      : routines_(routines), run_graph_(run_graph) {}

  absl::StatusOr<Tensors> Run(uint32_t number, Tensors values) const {
    const SavedRoutine& routine = routines_[number];
    std::vector<int> uses;
    const auto count = [&](uint32_t value) {
      uses.resize(std::max<size_t>(uses.size(), value + 1));
      ++uses[value];
    };
    for (const SavedStep& step : routine.steps) std::ranges::for_each(step.operands, count);
    std::ranges::for_each(routine.results, count);
    // A value's last user takes it, so that its memory is free as soon as that has ended.
    const auto take = [&](const std::vector<uint32_t>& numbers) {
      Tensors taken;
      for (uint32_t x : numbers) taken.push_back(--uses[x] > 0 ? values[x] : std::move(values[x]));
      return taken;
    };
    for (const SavedStep& step : routine.steps) {
      XF_ASSIGN_OR_RETURN(Tensors results, Run(step, take(step.operands)));
      std::ranges::move(results, std::back_inserter(values));
    }
    return take(routine.results);
  }

 private:
  absl::StatusOr<Tensors> Run(const SavedStep& step, Tensors operands) const {
    if (step.kind == Kind::kGraph) return RunGraph(step, std::move(operands));
    if (step.kind == Kind::kWhile) return RunWhile(step, std::move(operands));
    XF_ASSIGN_OR_RETURN(const int64_t first, ReadInteger(operands[0]));
    operands.erase(operands.begin());
    if (step.kind == Kind::kRepeat) return Repeat(step, first, std::move(operands));
    return Run(step.callees[first != 0 ? 0 : 1], std::move(operands));
  }

  absl::StatusOr<Tensors> RunGraph(const SavedStep& step, Tensors operands) const {
    const size_t inputs = operands.size() - step.symbols.size();
    std::vector<std::pair<uint32_t, int64_t>> symbols;
    for (uint32_t symbol : step.symbols) {
      XF_ASSIGN_OR_RETURN(const int64_t value, ReadInteger(operands[inputs + symbols.size()]));
      symbols.emplace_back(symbol, value);
    }
    operands.resize(inputs);
    return run_graph_(step.callees[0], operands, symbols);
  }

  absl::StatusOr<Tensors> RunWhile(const SavedStep& step, Tensors operands) const {
    while (true) {
      XF_ASSIGN_OR_RETURN(const Tensors test, Run(step.callees[0], operands));
      XF_ASSIGN_OR_RETURN(const int64_t goes_on, ReadInteger(test[0]));
      if (goes_on == 0) break;
      XF_ASSIGN_OR_RETURN(Tensors next, Run(step.callees[1], operands));
      std::ranges::move(next, operands.begin());
    }
    operands.resize(step.carried);
    return operands;
  }

  absl::StatusOr<Tensors> Repeat(const SavedStep& step, int64_t count, Tensors operands) const {
    if (count < 1) return Invalid("a scan needs at least one step");
    Tensors results(routines_[step.callees[0]].results.size());
    for (int64_t i = 0; i < count; ++i) {
      XF_ASSIGN_OR_RETURN(const Tensors next, Run(step.callees[0], operands));
      std::copy_n(next.begin(), step.carried, operands.begin());
      for (size_t j = step.carried; j < next.size(); ++j) {
        XF_RETURN_IF_ERROR(Stack(next[j], i, count, results[j]));
      }
    }
    std::copy_n(operands.begin(), step.carried, results.begin());
    return results;
  }

  const absl::Span<const SavedRoutine> routines_;
  const GraphRunner run_graph_;
};

}  // namespace

absl::Status VerifyRoutines(const ModelContents& model) {
  std::vector<int> nesting;
  for (const SavedRoutine& routine : model.routines) {
    const auto malformed = [&] { return Invalid("routine ", nesting.size(), " is malformed"); };
    size_t values = routine.arguments;
    const auto exists = [&](uint32_t value) { return value < values; };
    int depth = 0;
    for (const SavedStep& step : routine.steps) {
      const std::optional<size_t> results = CountResults(model, step, nesting.size());
      if (!results || !std::ranges::all_of(step.operands, exists)) return malformed();
      values += *results;
      if (step.kind == Kind::kGraph) continue;
      for (uint32_t callee : step.callees) depth = std::max(depth, nesting[callee] + 1);
    }
    if (!std::ranges::all_of(routine.results, exists)) return malformed();
    if (depth > kMostNesting) return Invalid("it nests more than ", kMostNesting, " routines");
    nesting.push_back(depth);
  }
  for (const SavedEntry& entry : model.entries) {
    if (entry.routine < 0) continue;
    if (entry.routine >= std::ssize(model.routines)) return Invalid("a routine is missing");
    const SavedRoutine& routine = model.routines[entry.routine];
    if (routine.arguments != entry.arguments() || routine.steps.empty() ||
        routine.steps.back().kind != Kind::kGraph ||
        routine.results.size() != LastGraph(model, entry).results) {
      return Invalid("the routine of ", entry.name, " does not fit it");
    }
  }
  return absl::OkStatus();
}

const SavedEntry& LastGraph(const ModelContents& model, const SavedEntry& entry) {
  if (entry.routine < 0) return entry;
  return model.entries[model.routines[entry.routine].steps.back().callees[0]];
}

absl::StatusOr<Tensors> RunRoutine(absl::Span<const SavedRoutine> routines, uint32_t number,
                                   Tensors arguments, GraphRunner run_graph) {
  return Interpreter(routines, run_graph).Run(number, std::move(arguments));
}

}  // namespace crossfuse
