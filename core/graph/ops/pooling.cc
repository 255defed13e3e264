// Pooling, as a reduction over windows.
#include <limits>

#include "graph/ops/sliding.h"

namespace crossfuse::ops {
namespace {

// Where each window starts along dim i of the image. In the padding it is negative.
Value Starts(Graph& g, const Shape& counts, int i, const Slide& slide) {
  return Sub(g, Mul(g, g.Iota(counts, i), slide.stride), slide.padding);
}

// One for each window, or one for all.
Value Divisors(Graph& g, const Shape& image, const Shape& counts, const std::vector<Slide>& slides,
               const Divisor& divisor, DType dtype) {
  if (divisor.fixed) return Full(g, {}, *divisor.fixed, dtype);
  Value product = Full(g, {}, 1, DType::kI64);
  for (int i = 0; i < std::ssize(slides); ++i) {
    const Slide& slide = slides[i];
    const int64_t margin = divisor.counts_padding ? slide.padding : 0;
    const Expr last_end = (counts[i] - 1) * slide.stride - slide.padding + slide.size;
    Value extent = g.Size(slide.size);
    if (margin < slide.padding || !IsNonNegative(image[i] + margin - last_end)) {
      const Value start = Starts(g, counts, i, slide), limit = g.Size(image[i] + margin);
      const Value end = Apply(g, Op::kMin, {Add(g, start, extent), limit});
      extent = Sub(g, end, Apply(g, Op::kMax, {start, -margin}));
    }
    product = Mul(g, product, extent);
  }
  return g.Cast(product, dtype);
}

std::optional<std::vector<Slide>> ListPoolSlides(Graph& g, absl::string_view op, Value x,
                                                 const Shape& window, const Sliding& sliding,
                                                 bool may_dilate) {
  auto slides = ListSlides(g, op, x, 0, window, sliding);
  if (!IsFloat(g.dtype(x))) g.Fail(op, "it takes only floats");
  for (int64_t dilation : sliding.dilations) {
    if (dilation != 1 && !may_dilate) g.Fail(op, "it takes no dilation");
  }
  return g.status().ok() ? slides : std::nullopt;
}

}  // namespace

Maxima MaxPool(Graph& g, Value x, const Shape& window, const Sliding& sliding) {
  const auto slides = ListPoolSlides(g, "max_pool", x, window, sliding, /*may_dilate=*/true);
  if (!slides) return {};
  const Shape image = ImageOf(g, x, window.size());
  const Shape counts = CountWindows(g, x, *slides, sliding.result);
  const Value windows = SlideOver(g, x, -std::numeric_limits<double>::infinity(), *slides, counts);
  const Dims dims = DimRange(g.rank(x), window.size());
  const Value winner = Reduce(g, Reduction::kArgMax, windows, dims);
  const std::vector<Expr> periods = RowMajorStrides(window);
  const auto number = [&](const Expr& e) {
    return e.is_constant() ? Operand(e.constant()) : Operand(g.Size(e));
  };
  Value position = Full(g, {}, 0, DType::kI64);
  for (int i = 0; i < std::ssize(window); ++i) {
    const Slide& slide = (*slides)[i];
    const Value tap = Apply(g, Op::kRem, {Div(g, winner, number(periods[i])), number(slide.size)});
    Value along = Add(g, Starts(g, counts, i, slide), Mul(g, tap, slide.dilation));
    // Padding wins a window that holds only -inf, which must name its first real element.
    const Value first_real = Remainder(g, along, Full(g, {}, slide.dilation, DType::kI64));
    along = Where(g, Less(g, along, 0), first_real, along);
    position = Add(g, Mul(g, position, g.Size(image[i])), along);
  }
  return {Reduce(g, Reduction::kMax, windows, dims), position};
}

Value AveragePool(Graph& g, Value x, const Shape& window, const Sliding& sliding,
                  const Divisor& divisor) {
  const auto slides = ListPoolSlides(g, "average_pool", x, window, sliding, /*may_dilate=*/false);
  if (!slides) return {};
  const Shape counts = CountWindows(g, x, *slides, sliding.result);
  const Value sums = Reduce(g, Reduction::kSum, SlideOver(g, Widen(g, x), 0, *slides, counts),
                            DimRange(g.rank(x), window.size()));
  const Value divisors =
      Divisors(g, ImageOf(g, x, window.size()), counts, *slides, divisor, g.dtype(sums));
  return Convert(g, Div(g, sums, divisors), g.dtype(x));
}

Value AveragePoolGradient(Graph& g, Value gradient, const Shape& window, const Sliding& sliding,
                          const Divisor& divisor) {
  constexpr absl::string_view kOp = "average_pool_gradient";
  const auto slides = ListPoolSlides(g, kOp, gradient, window, sliding, /*may_dilate=*/false);
  if (!slides) return {};
  if (sliding.result.empty()) return g.Fail(kOp, "it needs the sizes of the result's image");
  const Shape counts = ImageOf(g, gradient, window.size());
  const DType dtype = ComputeType(g.dtype(gradient));
  Value shares =
      Div(g, Widen(g, gradient), Divisors(g, sliding.result, counts, *slides, divisor, dtype));
  // Each share is put where its window starts. An element then sums those that start shortly
  // before it.
  const int rank = g.rank(gradient), first = rank - static_cast<int>(window.size());
  for (int i = 0; i < std::ssize(window) && g.contains(shares); ++i) {
    const Slide& slide = (*slides)[i];
    const Expr& length = sliding.result[i];
    Shape shape = g.shape(shares);
    shape[first + i] = Max(length + slide.padding, counts[i] * slide.stride) + slide.size - 1;
    Value starts =
        ReplaceSlice(g, Full(g, shape, 0, dtype), shares, first + i, slide.size - 1, slide.stride);
    starts = Narrow(g, starts, first + i, slide.padding, length + slide.size - 1);
    shares = Reduce(g, Reduction::kSum, g.Window(starts, first + i, length, slide.size), {rank});
  }
  return Convert(g, shares, g.dtype(gradient));
}

}  // namespace crossfuse::ops
