#include "crossfuse/conformance/check.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/text.h"
#include "judge/bounds.h"

namespace crossfuse::conformance {
namespace {

using absl::StrCat;

// In base 64, this much still fits in a graph's text.
constexpr int64_t kMaxDataBytes = 40 << 20;

bool MayDecideIndices(const Tensor& x) {
  return IsFloat(x.dtype) ? x.numel() <= 16 : x.numel() * ByteSize(x.dtype) <= 1 << 19;
}

// Passes everything on to the caller's host, and keeps a copy of what goes into and out of calls.
class Recorder : public Host {
 public:
  struct Record {
    std::vector<Tensor> operands, results;
  };

  Recorder(Host& host, const Program& program, Kept kept)
      : host_(host),
        device_(*program.device()),
        kept_(kept),
        calls_(program.graph().calls().size()) {}

  const Record& call(int index) const { return calls_[index]; }

  // Host copies of the tensors, as they are once all that has been launched has ended. Those
  // that are not kept have only their layouts.
  absl::StatusOr<std::vector<Tensor>> Snapshot(absl::Span<const Tensor> tensors) {
    if (const std::optional<xf_stream> stream = Stream()) {
      XF_RETURN_IF_ERROR(device_.Synchronize(*stream));
    }
    std::vector<Tensor> copies;
    for (const Tensor& tensor : tensors) {
      const bool blank = tensor.base == nullptr && tensor.numel() != 0;
      if (blank || (kept_ == Kept::kIndices && !MayDecideIndices(tensor))) {
        copies.push_back({tensor.dtype, tensor.sizes, tensor.strides});
      } else {
        XF_ASSIGN_OR_RETURN(copies.emplace_back(), tensor.CopyTo(nullptr));
      }
    }
    return copies;
  }

  absl::Status Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t> symbols, absl::Span<Tensor> results) override {
    XF_ASSIGN_OR_RETURN(calls_[index].operands, Snapshot(operands));
    XF_RETURN_IF_ERROR(host_.Call(index, name, operands, symbols, results));
    XF_ASSIGN_OR_RETURN(calls_[index].results, Snapshot(results));
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    return host_.Allocate(dtype, sizes, strides, device);
  }
  absl::StatusOr<Tensor> View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                              int64_t offset) override {
    return host_.View(base, sizes, strides, offset);
  }
  std::optional<xf_stream> Stream() override { return host_.Stream(); }
  void OnLaunch(const LaunchInfo& launch) override { host_.OnLaunch(launch); }
  void OnCopy(const CopyInfo& copy) override { host_.OnCopy(copy); }
  Tracer* tracer() override { return host_.tracer(); }
  void BeginBlocking() override { host_.BeginBlocking(); }
  void EndBlocking() override { host_.EndBlocking(); }

 private:
  Host& host_;
  Device& device_;
  const Kept kept_;
  std::vector<Record> calls_;
};

// A run, retold without its calls: their results are inputs, and their operands outputs.
struct Replay {
  Case c;
  CaseArguments arguments;
  std::vector<std::pair<std::string, Tensor>>
      outputs;  // What the device gave, and what it is called.
};

// A run that has failed has not made all of its tensors.
Tensor At(const std::vector<Tensor>& tensors, size_t i) {
  return i < tensors.size() ? tensors[i] : Tensor();
}

// An argument keeps its name, and a call's result takes the call's, if a directive can hold that.
std::string NameOf(const Graph& graph, const Node& node, const Case& c) {
  std::string stem = node.kind == NodeKind::kResult ? graph.node(node.operands[0]).name : node.name;
  std::ranges::replace_if(stem, std::not_fn(absl::ascii_isalnum), '_');
  if (stem.empty() || absl::ascii_isdigit(stem[0])) stem.insert(0, "x");
  std::string name = stem;
  for (size_t n = c.inputs.size(); c.inputs.contains(name); ++n) name = StrCat(stem, "_", n);
  return name;
}

absl::StatusOr<Replay> Retell(const Graph& graph, const Arguments& arguments,
                              const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                              const Recorder& recorder) {
  Replay replay;
  Graph& flat = replay.c.graph;
  XF_ASSIGN_OR_RETURN(replay.arguments.symbols, BindSymbols(graph, arguments));
  replay.arguments.scalars.assign(arguments.scalars.begin(), arguments.scalars.end());
  for (const auto& [name, expr] : graph.symbols()) {
    replay.c.rounds[0][name] = replay.arguments.symbols[flat.symbols().size()];
    flat.Symbol(name, expr.min(), expr.max());
  }
  std::vector<Value> values(graph.size());
  for (int id = 0; id < graph.size(); ++id) {
    Node node = graph.node(id);
    if (node.kind == NodeKind::kCall) {
      for (size_t k = 0; k < node.operands.size(); ++k) {
        flat.Output(values[node.operands[k].id]);
        replay.outputs.emplace_back(StrCat("operand ", k, " of ", node.name),
                                    At(recorder.call(node.ref).operands, k));
      }
    } else if (node.kind == NodeKind::kInput || node.kind == NodeKind::kResult) {
      const std::vector<Tensor>& source =
          node.operands.empty() ? inputs : recorder.call(graph.node(node.operands[0]).ref).results;
      values[id] = flat.Input(node.dtype, node.shape, NameOf(graph, node, replay.c));
      replay.arguments.inputs.push_back(At(source, node.ref));
      const Tensor& original =
          node.operands.empty() ? arguments.inputs[node.ref] : replay.arguments.inputs.back();
      replay.c.inputs[flat.node(values[id]).name].offset =
          (reinterpret_cast<uintptr_t>(original.base) + original.offset) % 64 /
          ByteSize(node.dtype);
    } else {
      if (node.kind == NodeKind::kScalar) {
        node.name = NameOf(graph, node, replay.c);
        replay.c.inputs[node.name].fill =
            StrCat("values:", PrintLiteral(arguments.scalars[node.ref]));
      }
      for (Value& operand : node.operands) operand = values[operand.id];
      values[id] = flat.Add(node);
    }
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    flat.Output(values[graph.outputs()[i].id]);
    replay.outputs.emplace_back(StrCat("output ", i), At(outputs, i));
  }
  for (const auto& [input, value] : graph.updates())
    flat.Update(values[input.id], values[value.id]);
  XF_RETURN_IF_ERROR(flat.status());
  return replay;
}

absl::StatusOr<std::string> Print(Replay& replay) {
  Case& c = replay.c;
  int64_t bytes = 0;
  for (const Tensor& x : replay.arguments.inputs)
    bytes += x.base ? x.numel() * ByteSize(x.dtype) : 0;
  const bool fits = bytes <= kMaxDataBytes;
  if (!fits) c.about += " The inputs were too large to keep, so most are seeded.";
  int64_t room = kMaxDataBytes;
  for (size_t i = 0; i < replay.arguments.inputs.size(); ++i) {
    const Tensor& x = replay.arguments.inputs[i];
    const Node& input = c.graph.node(c.graph.inputs()[i]);
    InputSpec& spec = c.inputs[input.name];
    if (x.strides != RowMajorStrides(x.sizes))
      spec.strides.assign(x.strides.begin(), x.strides.end());
    if (x.base && (fits || MayDecideIndices(x)) && (room -= x.numel() * ByteSize(x.dtype)) >= 0) {
      XF_ASSIGN_OR_RETURN(spec.data, DataOf(x));
    } else if (input.dtype == DType::kI64 || input.dtype == DType::kI32) {
      spec.fill = "values:0";  // It may hold indices, which have to stay in range.
    }
  }
  return PrintCase(c);
}

}  // namespace

absl::StatusOr<CheckedRun> RunChecked(const Program& program, const Arguments& arguments,
                                      Host* host) {
  const Graph& graph = program.graph();
  XF_RETURN_IF_ERROR(BindSymbols(graph, arguments).status());
  Host plain;
  Recorder recorder(host != nullptr ? *host : plain, program, Kept::kAll);
  CheckedRun run;
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> before, recorder.Snapshot(arguments.inputs));
  XF_ASSIGN_OR_RETURN(run.outputs, program.Run(arguments, &recorder));
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, recorder.Snapshot(run.outputs));
  XF_ASSIGN_OR_RETURN(Replay replay, Retell(graph, arguments, before, outputs, recorder));
  const absl::StatusOr<GraphBounds> bounds = ComputeBounds(replay.c.graph, replay.arguments);
  if (absl::IsOutOfRange(bounds.status())) return run;
  XF_RETURN_IF_ERROR(bounds.status());

  absl::Status verdict;
  for (size_t i = 0; i < replay.outputs.size(); ++i) {
    const auto& [name, actual] = replay.outputs[i];
    // A view of an input has not been computed, and shows the input's update if it has one.
    if (bounds->outputs[i].input >= 0) continue;
    verdict.Update(WithContext(CheckElements(actual, bounds->outputs[i], run.coverage), name));
  }
  for (size_t i = 0; i < graph.updates().size(); ++i) {
    const int input = graph.node(graph.updates()[i].input).ref;
    XF_ASSIGN_OR_RETURN(const auto after, recorder.Snapshot(arguments.inputs.subspan(input, 1)));
    verdict.Update(WithContext(CheckElements(after[0], bounds->updates[i], run.coverage),
                               StrCat("input ", input)));
  }
  if (!absl::IsDataLoss(verdict)) {
    XF_RETURN_IF_ERROR(verdict);
    return run;
  }
  run.mismatch = {std::string(verdict.message())};
  replay.c.about = absl::StrReplaceAll(
      StrCat("On ", program.device()->id(), ": ", verdict.message(), "."), {{"\n", " "}});
  XF_ASSIGN_OR_RETURN(run.mismatch->case_text, Print(replay));
  return run;
}

absl::StatusOr<std::vector<Tensor>> RunRecorded(const Program& program, const Arguments& arguments,
                                                Host& host, Kept kept, std::string& case_text) {
  XF_RETURN_IF_ERROR(BindSymbols(program.graph(), arguments).status());
  Recorder recorder(host, program, kept);
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> before, recorder.Snapshot(arguments.inputs));
  absl::StatusOr<std::vector<Tensor>> outputs = program.Run(arguments, &recorder);
  XF_ASSIGN_OR_RETURN(Replay replay, Retell(program.graph(), arguments, before, {}, recorder));
  replay.c.about = StrCat("A run on ", program.device()->id(), ".");
  XF_ASSIGN_OR_RETURN(case_text, Print(replay));
  return outputs;
}

}  // namespace crossfuse::conformance
