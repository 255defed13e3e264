#include "graph_picture.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "reports.h"

namespace crossfuse::cli {
namespace {

using absl::StrAppendFormat;

constexpr int kBoxWidth = 170, kBoxHeight = 40, kColumnPitch = 190, kRowPitch = 62, kMargin = 30;

std::string Title(const Node& node, int id) {
  if (node.kind == NodeKind::kPointwise) return absl::StrCat("%", id, " ", Info(node.op).name);
  const std::string title = absl::StrCat("%", id, " ", Name(node.kind));
  if (node.kind == NodeKind::kConstant) return absl::StrCat(title, " ", node.literal.ToString());
  const bool reduces = node.kind == NodeKind::kReduce || node.kind == NodeKind::kScan ||
                       node.kind == NodeKind::kArgSort;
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
  std::map<std::pair<int, int>, int> next;  // From a place that is taken, a column to try.
  for (int id = graph.size() - 1; id >= 0; --id) {
    Place& place = places[id];
    if (user[id] >= 0) place = {places[user[id]].row - 1, places[user[id]].column};
    std::vector<int> passed = {place.column};
    while (next.contains({place.row, place.column})) {
      passed.push_back(place.column = next[{place.row, place.column}]);
    }
    for (const int column : passed) next[{place.row, column}] = place.column + 1;
    for (const Value x : graph.node(id).operands) {
      if (user[x.id] < 0 || place.row < places[user[x.id]].row) user[x.id] = id;
    }
  }
  return places;
}

}  // namespace

std::string DrawGraph(const Graph& graph, const std::vector<PlannedLaunch>& launches) {
  const std::vector<Place> places = Arrange(graph);
  std::vector<std::vector<size_t>> launches_of(graph.size());
  std::vector<bool> is_output(graph.size());
  for (const Value x : graph.outputs()) is_output[x.id] = true;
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
    box(x, y, kBoxWidth, kBoxHeight, stripes == 0 ? "white" : "none", is_output[id] ? 3 : 1);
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
