#include "graph_analysis.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/reference_parts.h"
#include "reports.h"

namespace crossfuse::cli {
namespace {

using absl::StrAppendFormat;

// Works back from the results, marking the elements of each node that are needed.
class Demand {
 public:
  Demand(const Graph& graph, const conformance::CaseArguments& arguments)
      : graph_(graph), arguments_(arguments), needed_(graph.size()) {}

  absl::StatusOr<int64_t> LeastBytes() {
    for (const Value x : graph_.outputs()) Export(x);
    for (const Value call : graph_.calls()) {
      for (const Value x : graph_.node(call).operands) Export(x);
    }
    for (const auto& [input, value] : graph_.updates()) {
      if (input != value) Write(value);
    }
    for (int id = graph_.size() - 1; id >= 0; --id) {
      const std::vector<bool> needed = std::move(needed_[id]);
      const int64_t count = std::ranges::count(needed, true);
      if (count > 0) XF_RETURN_IF_ERROR(Visit(graph_.node(id), needed, count));
    }
    return bytes_;
  }

 private:
  Sizes SizesOf(Value x) const {
    Sizes sizes;
    for (const Expr& size : graph_.shape(x)) sizes.push_back(Evaluate(size, arguments_.symbols));
    return sizes;
  }
  std::vector<bool>& Of(Value x) {
    needed_[x.id].resize(Evaluate(Product(graph_.shape(x)), arguments_.symbols));
    return needed_[x.id];
  }
  void NeedFirst(Value x, int64_t count) {
    std::vector<bool>& needed = Of(x);
    std::fill_n(needed.begin(), std::min<int64_t>(count, std::ssize(needed)), true);
  }

  void Write(Value x) {
    NeedFirst(x, kNoUpperBound);
    bytes_ += std::ssize(Of(x)) * ByteSize(graph_.dtype(x));
  }
  void Export(Value x) {
    while (graph_.node(x).kind == NodeKind::kAlias) x = graph_.node(x).operands[0];
    const NodeKind kind = graph_.node(x).kind;
    if (kind != NodeKind::kInput && kind != NodeKind::kResult && exported_.insert(x.id).second) {
      Write(x);
    }
  }

  absl::Status Visit(const Node& node, const std::vector<bool>& needed, int64_t count) {
    const int64_t bytes = count * ByteSize(node.dtype);
    switch (node.kind) {
      case NodeKind::kInput:  // Elements may share memory.
        bytes_ += std::min(bytes, arguments_.inputs[node.ref].span_bytes());
        break;
      case NodeKind::kResult: bytes_ += bytes; break;
      case NodeKind::kPointwise:
      case NodeKind::kReshape:
      case NodeKind::kMaterialize:
        for (const Value x : node.operands) {
          std::vector<bool>& theirs = Of(x);
          for (size_t i = 0; i < needed.size(); ++i) theirs[i] = theirs[i] || needed[i];
        }
        break;
      case NodeKind::kPermute:
      case NodeKind::kBroadcast:
      case NodeKind::kSlice:
      case NodeKind::kPad:
      case NodeKind::kCat: return Trace(node, needed);
      case NodeKind::kGather:
      case NodeKind::kAlias:
        for (const Value x : node.operands) NeedFirst(x, count);
        break;
      default:
        for (const Value x : node.operands) NeedFirst(x, kNoUpperBound);
    }
    return absl::OkStatus();
  }

  // Runs a view on tensors whose elements say where they came from.
  absl::Status Trace(Node node, const std::vector<bool>& needed) {
    const int64_t arity = std::ssize(node.operands);
    std::vector<Tensor> labels(arity);
    for (int64_t k = 0; k < arity; ++k) {
      XF_ASSIGN_OR_RETURN(labels[k], Tensor::Empty(DType::kI64, SizesOf(node.operands[k])));
      for (int64_t i = 0, count = std::ssize(Of(node.operands[k])); i < count; ++i) {
        reference::StoreBits(labels[k].data(), 8, i, i * arity + k);
      }
    }
    node.dtype = DType::kI64;
    XF_ASSIGN_OR_RETURN(const Tensor moved,
                        reference::EvaluateNode(node, labels, arguments_.symbols));
    for (int64_t i = 0; i < needed.size(); ++i) {
      const uint64_t label = reference::LoadBits(moved.data(), 8, i);
      if (needed[i]) needed_[node.operands[label % arity].id][label / arity] = true;
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  const conformance::CaseArguments& arguments_;
  std::vector<std::vector<bool>> needed_;
  std::set<int> exported_;
  int64_t bytes_ = 0;
};

constexpr int kBoxWidth = 170, kBoxHeight = 40, kColumnPitch = 190, kRowPitch = 62, kMargin = 30;

std::string Title(const Node& node, int id) {
  if (node.kind == NodeKind::kPointwise) return absl::StrCat("%", id, " ", Info(node.op).name);
  const std::string title = absl::StrCat("%", id, " ", Name(node.kind));
  if (node.kind == NodeKind::kConstant) return absl::StrCat(title, " ", node.literal.ToString());
  const bool reduces = node.kind == NodeKind::kReduce || node.kind == NodeKind::kScan;
  return absl::StrCat(title, " ", reduces ? Name(node.reduction) : node.name);
}

std::string Colour(size_t launch) {
  return absl::StrFormat("hsl(%d,70%%,84%%)", (205 + launch * 137) % 360);
}

struct Place {
  int row = 0, column = 0;
};

// Puts each node just above its first user, and as near to that user's column as is free.
std::vector<Place> Arrange(const Graph& graph) {
  std::vector<Place> places(graph.size());
  for (int id = 0; id < graph.size(); ++id) {
    for (const Value x : graph.node(id).operands) {
      places[id].row = std::max(places[id].row, places[x.id].row + 1);
    }
  }
  std::vector<int> user(graph.size(), -1);
  std::set<std::pair<int, int>> taken;
  for (int id = graph.size() - 1; id >= 0; --id) {
    Place& place = places[id];
    if (user[id] >= 0) place = {places[user[id]].row - 1, places[user[id]].column};
    while (!taken.emplace(place.row, place.column).second) ++place.column;
    for (const Value x : graph.node(id).operands) {
      if (user[x.id] < 0 || place.row < places[user[x.id]].row) user[x.id] = id;
    }
  }
  return places;
}

}  // namespace

absl::StatusOr<int64_t> LeastBytes(const Graph& graph,
                                   const conformance::CaseArguments& arguments) {
  return Demand(graph, arguments).LeastBytes();
}

std::string DrawGraph(const Graph& graph, const std::vector<PlannedLaunch>& launches) {
  const std::vector<Place> places = Arrange(graph);
  std::vector<std::vector<size_t>> launches_of(graph.size());
  std::string edges, boxes;
  const auto text = [&](int x, int y, absl::string_view words) {
    constexpr size_t kFits = 23;
    StrAppendFormat(
        &boxes,
        R"(<text x="%d" y="%d">%s</text>)"
        "\n",
        x, y, Xml(words.size() > kFits ? absl::StrCat(words.substr(0, kFits - 2), "..") : words));
  };
  const auto box = [&](int x, int y, int width, int height, absl::string_view fill, int stroke) {
    StrAppendFormat(
        &boxes,
        R"(<rect x="%d" y="%d" width="%d" height="%d" fill="%s" stroke="#333" stroke-width="%d"/>)",
        x, y, width, height, fill, stroke);
  };
  int top = kMargin;
  for (size_t i = 0; i < launches.size(); ++i, top += 20) {
    for (const Value x : launches[i].nodes) launches_of[x.id].push_back(i);
    box(kMargin, top - 12, 14, 14, Colour(i), 1);
    text(kMargin + 22, top, absl::StrCat("launch ", i, ": ", launches[i].info.name));
  }
  int width = kColumnPitch + 2 * kMargin, height = top;
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    const int x = kMargin + places[id].column * kColumnPitch, y = top + places[id].row * kRowPitch;
    width = std::max(width, x + kBoxWidth + kMargin);
    height = std::max(height, y + kBoxHeight + kMargin);
    for (const Value operand : node.operands) {
      const Place from = places[operand.id];
      const int x0 = kMargin + from.column * kColumnPitch,
                y0 = top + from.row * kRowPitch + kBoxHeight;
      // An edge that skips rows runs down the gap to the left of its column.
      const int gap = x0 - 4 - 3 * (operand.id % 4);
      StrAppendFormat(&edges, "M%d %d", x0 + kBoxWidth / 2, y0);
      if (from.row + 1 < places[id].row) StrAppendFormat(&edges, "L%d %dV%d", gap, y0 + 11, y - 11);
      StrAppendFormat(&edges, "L%d %d", x + kBoxWidth / 2, y);
    }
    // A node that several launches compute has a stripe for each.
    const int stripes = static_cast<int>(launches_of[id].size());
    for (int i = 0; i < stripes; ++i) {
      const int left = kBoxWidth * i / stripes;
      box(x + left, y, kBoxWidth - left, kBoxHeight, Colour(launches_of[id][i]), 0);
    }
    const bool is_output = std::ranges::count(graph.outputs(), Value{id}) > 0;
    box(x, y, kBoxWidth, kBoxHeight, stripes == 0 ? "white" : "none", is_output ? 3 : 1);
    text(x + 6, y + 16, Title(node, id));
    if (node.kind != NodeKind::kCall) text(x + 6, y + 32, graph.Describe(Value{id}));
  }
  return absl::StrFormat(R"(<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" )"
                         R"(font-family="monospace" font-size="11.5">)"
                         "\n"
                         R"(<rect width="100%%" height="100%%" fill="white"/>)"
                         "\n"
                         R"(<path d="%s" fill="none" stroke="#777"/>)"
                         "\n%s</svg>\n",
                         width, height, edges, boxes);
}

}  // namespace crossfuse::cli
