#include "graph/ops/sliding.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "graph/dims.h"

namespace crossfuse::ops {

std::optional<std::vector<Slide>> ListSlides(Graph& g, absl::string_view op, Value x, int leading,
                                             const Shape& window, const Sliding& sliding) {
  constexpr int64_t kLargestSetting = int64_t{1} << 31;
  const auto fail = [&](const auto&... problem) {
    g.Fail(op, absl::StrCat(problem...));
    return std::nullopt;
  };
  const size_t rank = window.size();
  if (rank == 0 || g.rank(x) < leading + std::ssize(window)) {
    return fail("a window of ", g.Describe(window), " cannot move over ", g.Describe(x));
  }
  for (size_t count : {sliding.strides.size(), sliding.paddings.size(), sliding.dilations.size(),
                       sliding.result.size()}) {
    if (count != 0 && count != rank) return fail("a setting has ", count, " entries, not ", rank);
  }
  std::vector<Slide> slides;
  for (size_t i = 0; i < rank; ++i) {
    Slide& slide = slides.emplace_back(Slide{window[i]});
    if (!sliding.strides.empty()) slide.stride = sliding.strides[i];
    if (!sliding.paddings.empty()) slide.padding = sliding.paddings[i];
    if (!sliding.dilations.empty()) slide.dilation = sliding.dilations[i];
    if (slide.size.max() < 1 || slide.stride < 1 || slide.dilation < 1 || slide.padding < 0) {
      return fail("the window, strides and dilations must be positive, and no padding negative");
    }
    if (std::max({slide.stride, slide.padding, slide.dilation}) > kLargestSetting) {
      return fail("a stride, padding or dilation is above ", kLargestSetting);
    }
  }
  return slides;
}

Shape ImageOf(const Graph& g, Value x, size_t rank) {
  const Shape shape = g.shape(x);
  return shape.size() < rank ? Shape(rank)
                             : Shape(shape.end() - static_cast<int>(rank), shape.end());
}

Shape CountWindows(const Graph& g, Value x, const std::vector<Slide>& slides, const Shape& wanted) {
  if (!wanted.empty()) return wanted;
  Shape counts = ImageOf(g, x, slides.size());
  for (size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    counts[i] = FloorDiv(counts[i] + 2 * slide.padding - slide.Span(), slide.stride) + 1;
  }
  return counts;
}

Value PadImage(Graph& g, Value x, Operand fill, const Shape& before, const Shape& after) {
  const Shape none(before.size());
  if (!g.contains(x) || (before == none && after == none)) return x;
  Shape low(g.rank(x) - before.size()), high = low;
  low.insert(low.end(), before.begin(), before.end());
  high.insert(high.end(), after.begin(), after.end());
  return g.Pad(x, fill.In(g, g.dtype(x)), low, high);
}

Value SlideOver(Graph& g, Value x, Operand fill, const std::vector<Slide>& slides,
                const Shape& counts) {
  const Shape image = ImageOf(g, x, slides.size()), fitting = CountWindows(g, x, slides, {});
  Shape before, after;
  for (size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    const Expr needed = (counts[i] - 1) * slide.stride + slide.Span() - slide.padding - image[i];
    before.emplace_back(slide.padding);
    // A constant amount keeps the padded sizes simple.
    after.push_back(needed.is_constant()                    ? Max(needed, 0)
                    : IsNonNegative(fitting[i] - counts[i]) ? slide.padding
                                                            : slide.padding + slide.stride - 1);
  }
  int dim = g.rank(x) - static_cast<int>(slides.size());
  x = PadImage(g, x, fill, before, after);
  for (size_t i = 0; i < slides.size(); ++i) {
    x = g.Window(x, dim++, counts[i], slides[i].size, slides[i].stride, slides[i].dilation);
  }
  return x;
}

}  // namespace crossfuse::ops
