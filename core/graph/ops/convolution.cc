// Convolutions, as contractions of windows. In two dims:
//
//   x [n, groups, c, height, width]  ->  pad, window  ->  [n, groups, c, y, x, r, s]
//   weight [groups, outputs, c, r, s]
//   contracted over c, r and s, with the groups as the batch:  [groups, n, y, x, outputs]
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "graph/ops/sliding.h"

namespace crossfuse::ops {
namespace {

template <typename T>
std::vector<T> Join(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Checks what all convolutions ask of their two operands.
std::optional<std::vector<Slide>> Check(Graph& g, absl::string_view op, Value x, Value other,
                                        const Shape& window, const Sliding& sliding,
                                        int64_t groups) {
  if (g.rank(x) != std::ssize(window) + 2 || g.rank(other) != g.rank(x) ||
      g.dtype(other) != g.dtype(x)) {
    g.Fail(op, absl::StrCat("it takes two tensors of one type, and of one rank above 2, not ",
                            g.Describe(x), " and ", g.Describe(other)));
  }
  if (groups < 1) g.Fail(op, "the number of groups must be positive");
  return g.status().ok() ? ListSlides(g, op, x, 2, window, sliding) : std::nullopt;
}

Shape WindowOf(const Graph& g, Value weight) {
  return ImageOf(g, weight, std::max(g.rank(weight) - 2, 0));
}

// Splits a dim of channels into the groups, and the channels of each.
Value SplitGroups(Graph& g, absl::string_view op, Value x, int dim, int64_t groups) {
  if (!g.contains(x)) return x;
  Shape shape = g.shape(x);
  if (Mod(shape[dim], groups).min() > 0) {
    return g.Fail(op, absl::StrCat("dim ", dim, " of ", g.Describe(x), " does not divide into ",
                                   groups, " groups"));
  }
  shape[dim] = FloorDiv(shape[dim], groups);
  shape.insert(shape.begin() + dim, groups);
  return g.Reshape(x, shape);
}

// Gives the sums this shape, which is [batch, outputs, image...], adds the bias and rounds.
Value Finish(Graph& g, Value sums, const Shape& shape, std::optional<Value> bias, DType dtype) {
  sums = g.Reshape(sums, shape);
  if (bias) sums = Add(g, sums, g.Broadcast(Convert(g, *bias, g.dtype(sums)), shape, {1}));
  return Convert(g, sums, dtype);
}

// With a stride s, position q*s + phase of a transposed convolution's result takes only the taps
// phase, phase + s and so on, from x[q], x[q - 1] and so on. So the phases are the channels of a
// convolution of stride 1, which multiplies no inserted zeros. The first `size % s` phases have one
// more tap than the others, and so make a contraction of their own.
class Phases {
 public:
  Phases(Graph& g, std::vector<Slide> slides, Shape counts)
      : g_(g), slides_(std::move(slides)), counts_(std::move(counts)), rank_(slides_.size()) {}

  static Expr MostTaps(const Slide& slide) { return FloorDiv(slide.size - 1, slide.stride) + 1; }

  // Takes x as [n, groups, c, image...] and the weight as [groups, c, outputs, window...], with the
  // taps of the dims before `i` after those. Gives [groups, n, q..., phases..., outputs].
  Value Sum(Value x, Value weight, size_t i = 0) {
    if (i == rank_) return Contract(x, weight);
    const Slide& slide = slides_[i];
    const int dim = 3 + static_cast<int>(i);
    const Expr longer = Mod(slide.size, slide.stride), most = MostTaps(slide);
    const auto part = [&](const Expr& first, const Expr& phases, const Expr& taps) {
      if (!g_.contains(x) || !g_.contains(weight)) return Value();
      const Expr skipped = (most - taps) * slide.dilation;
      const Value image = Narrow(g_, x, dim, skipped, g_.shape(x)[dim] - skipped);
      const Value windows = g_.Window(image, dim, counts_[i], taps, 1, slide.dilation);
      const Value rest = Narrow(g_, weight, dim, first, slide.size - first);
      return Sum(Flip(g_, windows, {g_.rank(x)}),
                 g_.Window(rest, dim, phases, taps, 1, slide.stride), i + 1);
    };
    if (longer == 0) return part(0, slide.stride, most);
    const Value head = part(0, longer, most);
    if (!g_.contains(head)) return head;
    const int phase_dim = static_cast<int>(2 + rank_ + i);
    if (most != 1) return g_.Cat({head, part(longer, slide.stride - longer, most - 1)}, phase_dim);
    Shape low(g_.rank(head)), high = low;
    high[phase_dim] = slide.stride - longer;
    return g_.Pad(head, Operand(0).In(g_, g_.dtype(head)), low, high);
  }

 private:
  Value Contract(Value windows, Value weight) {
    const Dims taps = DimRange(3 + rank_, rank_);
    weight = g_.Permute(weight, Join(Join(Join({0, 1}, DimRange(3, rank_)), {2}), taps));
    return g_.Contract(windows, weight, {{1}, {0}, Join({2}, taps), Join({1}, taps)},
                       ComputeType(g_.dtype(windows)));
  }

  Graph& g_;
  const std::vector<Slide> slides_;
  const Shape counts_;
  const size_t rank_;
};

}  // namespace

Value Convolution(Graph& g, Value x, Value weight, std::optional<Value> bias,
                  const Sliding& sliding, int64_t groups) {
  constexpr absl::string_view kOp = "convolution";
  const auto slides = Check(g, kOp, x, weight, WindowOf(g, weight), sliding, groups);
  if (!slides) return {};
  const size_t rank = slides->size();
  const Shape counts = CountWindows(g, x, *slides, sliding.result);
  const Value windows = SplitGroups(g, kOp, SlideOver(g, x, 0, *slides, counts), 1, groups);
  const ContractDims dims{{1}, {0}, Join({2}, DimRange(3 + rank, rank)), DimRange(2, rank + 1)};
  Value sums =
      g.Contract(windows, SplitGroups(g, kOp, weight, 0, groups), dims, ComputeType(g.dtype(x)));
  sums = g.Permute(sums, Join({1, 0, static_cast<int>(rank) + 2}, DimRange(2, rank)));
  return Finish(g, sums, Join({g.shape(x)[0], g.shape(weight)[0]}, counts), bias, g.dtype(x));
}

Value TransposedConvolution(Graph& g, Value x, Value weight, std::optional<Value> bias,
                            const Sliding& sliding, int64_t groups) {
  constexpr absl::string_view kOp = "transposed_convolution";
  auto slides = Check(g, kOp, x, weight, WindowOf(g, weight), sliding, groups);
  if (!slides) return {};
  const int rank = static_cast<int>(slides->size());
  const DType dtype = g.dtype(x);
  const Shape leading = {g.shape(x)[0], g.shape(weight)[1] * groups};
  Shape image = ImageOf(g, x, rank), result = sliding.result, counts, before, after, whole;
  for (int i = 0; i < rank && g.contains(x); ++i) {
    Slide& slide = (*slides)[i];
    if (sliding.result.empty()) {
      result.push_back((image[i] - 1) * slide.stride + slide.Span() - 2 * slide.padding);
    }
    // Where the phases have no simple form, zeros between x's elements take the stride's place.
    if (slide.stride > 1 && (slide.dilation > 1 || !slide.size.is_constant())) {
      Shape spread = g.shape(x);
      image[i] = spread[2 + i] = image[i] * slide.stride;
      x = ReplaceSlice(g, Full(g, spread, 0, dtype), x, 2 + i, 0, std::exchange(slide.stride, 1));
    }
    const Expr reach = (Phases::MostTaps(slide) - 1) * slide.dilation;
    counts.push_back(FloorDiv(result[i] - 1 + slide.padding % slide.stride, slide.stride) + 1);
    before.push_back(reach - slide.padding / slide.stride);
    after.push_back(counts[i] + reach - before[i] - image[i]);
    whole.push_back(counts[i] * slide.stride);
  }
  if (!g.contains(x)) return x;
  x = SplitGroups(g, kOp, PadImage(g, x, 0, before, after), 1, groups);
  Value sums = Phases(g, *slides, counts).Sum(x, SplitGroups(g, kOp, weight, 0, groups));
  Dims order = {1, 0, 2 + 2 * rank};
  for (int i = 0; i < rank; ++i) order.insert(order.end(), {2 + i, 2 + rank + i});
  sums = g.Reshape(g.Permute(sums, order), Join(leading, whole));
  for (int i = 0; i < rank; ++i) {
    sums = Narrow(g, sums, 2 + i, (*slides)[i].padding % (*slides)[i].stride, result[i]);
  }
  return Finish(g, sums, Join(leading, result), bias, dtype);
}

Value ConvolutionWeightGradient(Graph& g, Value x, Value gradient, const Shape& window,
                                const Sliding& sliding, int64_t groups) {
  constexpr absl::string_view kOp = "convolution_weight_gradient";
  const auto slides = Check(g, kOp, x, gradient, window, sliding, groups);
  if (!slides) return {};
  const Value windows = SlideOver(g, x, 0, *slides, ImageOf(g, gradient, window.size()));
  const Dims pixels = Join({0}, DimRange(3, window.size()));
  const Value left = SplitGroups(g, kOp, gradient, 1, groups);
  const Value sums = g.Contract(left, SplitGroups(g, kOp, windows, 1, groups),
                                {{1}, {1}, pixels, pixels}, g.dtype(x));
  return g.Reshape(sums, Join({g.shape(gradient)[1], FloorDiv(g.shape(x)[1], groups)}, window));
}

}  // namespace crossfuse::ops
