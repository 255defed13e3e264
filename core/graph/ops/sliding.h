// What convolution and pooling share: a window's way over an image.
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/ops.h"
#include "graph/dims.h"

namespace crossfuse::ops {

// One dim of the image.
struct Slide {
  Expr size;  // Of the window.
  int64_t stride = 1, padding = 0, dilation = 1;

  Expr Span() const { return (size - 1) * dilation + 1; }
};

// Fills in the defaults. Nothing, and a mistake in the graph's status, if the settings do not suit
// the window, or if x has fewer than `leading` dims before its image.
std::optional<std::vector<Slide>> ListSlides(Graph& g, absl::string_view op, Value x, int leading,
                                             const Shape& window, const Sliding& sliding);

// The sizes of x's last dims.
Shape ImageOf(const Graph& g, Value x, size_t rank);

// `wanted`, or if that is empty, how many windows fit along each dim of x's image.
Shape CountWindows(const Graph& g, Value x, const std::vector<Slide>& slides, const Shape& wanted);

// x with `fill` before and after its image.
Value PadImage(Graph& g, Value x, Operand fill, const Shape& before, const Shape& after);

// The windows of x, padded with `fill`. The image's dims count them, and their own dims come last.
Value SlideOver(Graph& g, Value x, Operand fill, const std::vector<Slide>& slides,
                const Shape& counts);

}  // namespace crossfuse::ops
