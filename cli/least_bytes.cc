#include "least_bytes.h"

#include <algorithm>
#include <compare>
#include <map>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

namespace crossfuse::cli {
namespace {

// Positions along one dim, ascending. There is at least one.
struct Progression {
  int64_t first = 0, step = 1, count = 1;

  int64_t end() const { return first + (count - 1) * step + 1; }
  // How many lie below the position.
  int64_t Below(int64_t position) const {
    return std::clamp<int64_t>((position - first + step - 1) / step, 0, count);
  }
  friend auto operator<=>(const Progression&, const Progression&) = default;
};
using Box = std::vector<Progression>;

// The needed elements of a value include those of the boxes, and number at least `fewest`.
struct Region {
  std::set<Box> boxes;
  int64_t fewest = 0;
};

constexpr size_t kMaxBoxes = 1024;
constexpr int64_t kMaxSteps = 1 << 25;

int64_t Volume(const Box& box) {
  int64_t volume = 1;
  for (const Progression& along : box) volume *= along.count;
  return volume;
}

// Works back from the results, finding the elements of each node that are needed.
class Demand {
 public:
  Demand(const Graph& graph, const conformance::CaseArguments& arguments)
      : graph_(graph), arguments_(arguments), needed_(graph.size()) {}

  int64_t LeastBytes() {
    for (const Value x : graph_.outputs()) Export(x);
    for (const Value call : graph_.calls()) {
      for (const Value x : graph_.node(call).operands) Export(x);
    }
    for (const auto& [input, value] : graph_.updates()) {
      if (input != value) Write(value);
    }
    for (int id = graph_.size() - 1; id >= 0; --id) {
      const Region region = std::exchange(needed_[id], {});
      if (region.fewest > 0) Visit(Value{id}, region);
    }
    return bytes_;
  }

 private:
  int64_t Size(Value x, int dim) const { return Number(graph_.node(x).shape[dim]); }
  int64_t Number(const Expr& e) const { return Evaluate(e, arguments_.symbols); }
  int64_t Elements(Value x) const { return Volume(Whole(x)); }
  Box Whole(Value x) const {
    Box box(graph_.rank(x));
    for (int d = 0; d < graph_.rank(x); ++d) box[d].count = Size(x, d);
    return box;
  }

  void NeedSome(Value x, int64_t count) {
    if (count >= Elements(x)) return NeedAll(x);
    needed_[x.id].fewest = std::max(needed_[x.id].fewest, count);
  }
  void NeedAll(Value x) { needed_[x.id] = {{Whole(x)}, Elements(x)}; }
  void Need(Value x, Box box) {
    Region& region = needed_[x.id];
    NeedSome(x, Volume(box));
    if (region.fewest < Elements(x) && region.boxes.size() < kMaxBoxes && --steps_left_ > 0) {
      region.boxes.insert(std::move(box));
    }
  }

  // The elements of the boxes' union, in the dims from `dim` on. Too few, once the steps are spent.
  int64_t CountUnion(const std::vector<const Box*>& boxes, size_t dim) {
    if (boxes.empty()) return 0;
    if (dim == boxes[0]->size()) return 1;
    std::set<int64_t> edges;
    for (const Box* box : boxes) edges.insert({(*box)[dim].first, (*box)[dim].end()});
    // Between two edges, which boxes hold a position repeats with their steps.
    std::map<std::vector<const Box*>, int64_t> positions;
    for (auto low = edges.begin(), high = std::next(low); high != edges.end(); low = high++) {
      const int64_t length = *high - *low;
      int64_t period = 1;
      for (const Box* box : boxes) {
        const int64_t step = (*box)[dim].step, factor = step / std::gcd(step, period);
        period = factor > length / period ? length : period * factor;
      }
      for (int64_t i = 0; i < period && (steps_left_ -= std::ssize(boxes)) > 0; ++i) {
        std::vector<const Box*> holders;
        for (const Box* box : boxes) {
          if ((*box)[dim].Below(*low + i + 1) > (*box)[dim].Below(*low + i)) holders.push_back(box);
        }
        positions[holders] += (length - i + period - 1) / period;
      }
    }
    int64_t total = 0;
    for (const auto& [holders, count] : positions) total += count * CountUnion(holders, dim + 1);
    return total;
  }

  int64_t Count(const Region& region) {
    if (region.boxes.size() < 2 || steps_left_ <= 0) return region.fewest;
    std::vector<const Box*> boxes;
    for (const Box& box : region.boxes) boxes.push_back(&box);
    return std::max(region.fewest, CountUnion(boxes, 0));
  }

  void Move(int64_t bytes) { bytes_ += std::min(bytes, kNoUpperBound - bytes_); }
  void Write(Value x) {
    NeedAll(x);
    Move(Elements(x) * ByteSize(graph_.dtype(x)));
  }
  void Export(Value x) {
    while (exported_.insert(x.id).second) {
      const Node& node = graph_.node(x);
      if (node.kind == NodeKind::kInput || node.kind == NodeKind::kResult) return;
      if (node.kind != NodeKind::kAlias) return Write(x);
      x = node.operands[0];
    }
  }

  void Visit(Value value, const Region& region) {
    const Node& node = graph_.node(value);
    const int64_t count = Count(region), bytes = count * ByteSize(node.dtype);
    const Value x = node.operands.empty() ? Value() : node.operands[0];
    switch (node.kind) {
      case NodeKind::kInput:  // Elements may share memory.
        return Move(std::min(bytes, arguments_.inputs[node.ref].span_bytes()));
      case NodeKind::kResult: return Move(bytes);
      case NodeKind::kPointwise:
      case NodeKind::kMaterialize:
      case NodeKind::kPermute:
      case NodeKind::kSlice:
        for (const Value operand : node.operands) {
          NeedSome(operand, count);
          for (const Box& box : region.boxes) Need(operand, Source(node, box));
        }
        return;
      case NodeKind::kBroadcast: {
        const int64_t repeats = Elements(value) / Elements(x);
        NeedSome(x, (count + repeats - 1) / repeats);
        for (const Box& box : region.boxes) Need(x, Source(node, box));
        return;
      }
      case NodeKind::kPad: {
        Sizes corner;
        for (const Expr& low : node.sizes) corner.push_back(Number(low));
        const int64_t inside = NeedPart(value, region, count, x, corner);
        if (inside < count) NeedAll(node.operands[1]);
        return;
      }
      case NodeKind::kCat: {
        Sizes corner(node.rank(), 0);
        for (const Value part : node.operands) {
          NeedPart(value, region, count, part, corner);
          corner[node.dims[0]] += Size(part, node.dims[0]);
        }
        return;
      }
      case NodeKind::kWindow:  // An element is in no more windows than a window has elements.
        if (count == Elements(value) && Covers(node)) return NeedAll(x);
        return NeedSome(x, count / std::max<int64_t>(Size(value, node.rank() - 1), 1));
      case NodeKind::kReshape:
        NeedSome(x, count);
        for (const Box& box : region.boxes) NeedReshaped(value, box, x);
        return;
      case NodeKind::kGather:
      case NodeKind::kAlias:
        for (const Value operand : node.operands) NeedSome(operand, count);
        return;
      default:
        for (const Value operand : node.operands) NeedAll(operand);
    }
  }

  // Whether the windows leave out no element of their operand.
  bool Covers(const Node& window) const {
    const int dim = window.dims[0];
    const int64_t size = Number(window.shape.back()), step = window.steps[0];
    return window.steps[1] == 1 && size >= step &&
           (Number(window.shape[dim]) - 1) * step + size == Size(window.operands[0], dim);
  }

  // The elements of the operand that a box of the result comes from.
  Box Source(const Node& node, const Box& box) const {
    Box from = box;
    if (node.kind == NodeKind::kBroadcast) {
      from.resize(node.dims.size());
      for (int d = 0; d < std::ssize(from); ++d) {
        from[d] = Size(node.operands[0], d) == 1 ? Progression() : box[node.dims[d]];
      }
    }
    for (int d = 0; d < node.rank(); ++d) {
      if (node.kind == NodeKind::kPermute) from[node.dims[d]] = box[d];
      if (node.kind != NodeKind::kSlice) continue;
      const int64_t step = node.steps[d], lowest = step > 0 ? box[d].first : box[d].end() - 1;
      from[d].first = Number(node.sizes[d]) + lowest * step;
      from[d].step = box[d].count == 1 ? 1 : box[d].step * std::abs(step);
    }
    return from;
  }

  // For an operand that lies within `whole` from `corner` on. Returns how much of `whole` it fills.
  int64_t NeedPart(Value whole, const Region& region, int64_t count, Value part,
                   const Sizes& corner) {
    const auto clip = [&](Box box) {
      for (int d = 0; d < std::ssize(box); ++d) {
        Progression& along = box[d];
        const int64_t before = along.Below(corner[d]);
        along.count = along.Below(corner[d] + Size(part, d)) - before;
        along.first += before * along.step - corner[d];
      }
      return box;
    };
    const int64_t filled = Volume(clip(Whole(whole)));
    NeedSome(part, count - (Elements(whole) - filled));
    for (const Box& box : region.boxes) {
      if (Box inside = clip(box); Volume(inside) > 0) Need(part, std::move(inside));
    }
    return filled;
  }

  // A box stays one if each of its dims, counted in row-major order, steps within one dim of x.
  void NeedReshaped(Value reshaped, const Box& box, Value x) {
    // Innermost first, with neighbours joined where one continues the other.
    std::vector<Progression> runs;
    int64_t first = 0;
    for (int64_t d = std::ssize(box) - 1, stride = 1; d >= 0; stride *= Size(reshaped, d--)) {
      first += box[d].first * stride;
      if (box[d].count == 1) continue;
      if (!runs.empty() && runs.back().step * runs.back().count == box[d].step * stride) {
        runs.back().count *= box[d].count;
      } else {
        runs.push_back({0, box[d].step * stride, box[d].count});
      }
    }
    Box from(graph_.rank(x));
    auto run = runs.begin();
    for (int64_t d = std::ssize(from) - 1, stride = 1; d >= 0; stride *= Size(x, d--)) {
      const int64_t size = Size(x, d);
      from[d].first = first / stride % size;
      if (run == runs.end() || run->step >= stride * size) continue;
      if (run->step % stride != 0) return;
      from[d].step = run->step / stride;
      from[d].count = run->count;
      if (from[d].end() <= size) {
        ++run;
        continue;
      }
      // It wraps round, and the next dim counts how often.
      from[d].count = size / from[d].step;
      if (size % from[d].step != 0 || from[d].end() > size || run->count % from[d].count != 0)
        return;
      *run = {0, stride * size, run->count / from[d].count};
    }
    if (run == runs.end()) Need(x, std::move(from));
  }

  const Graph& graph_;
  const conformance::CaseArguments& arguments_;
  std::vector<Region> needed_;
  std::set<int> exported_;
  int64_t bytes_ = 0, steps_left_ = kMaxSteps;
};

}  // namespace

int64_t LeastBytes(const Graph& graph, const conformance::CaseArguments& arguments) {
  return Demand(graph, arguments).LeastBytes();
}

}  // namespace crossfuse::cli
