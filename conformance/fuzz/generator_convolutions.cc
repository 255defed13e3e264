// Chains of convolutions and pooling, with the pointwise work that models put between them. As in
// generator_steps.cc, no call has two arguments that draw random numbers or add nodes.
#include <algorithm>

#include "crossfuse/ops.h"
#include "fuzz/generator.h"

namespace crossfuse::conformance {
namespace {

constexpr int64_t kMostProducts = 600'000;  // Bounds the time that the judge and a simulator take.

}  // namespace

// [batch, channels, image...], with an image of one to three dims that has elements.
Shape Generator::ImageShape() {
  Shape shape = {NewSize(3), random_.Pick({1, 2, 3, 4, 6, 8, 12, 16, 18, 24, 40})};
  const int rank = random_.Pick({1, 2, 2, 2, 2, 3});
  for (int i = 0; i < rank; ++i) shape.push_back(NewSize(rank == 1 ? 70 : rank == 2 ? 17 : 5) + 1);
  return shape;
}

Value Generator::Slide(Value x) {
  const Shape shape = graph_.shape(x);
  const DType dtype = graph_.dtype(x);
  if (shape.size() < 3 || shape.size() > 5 || !shape[1].is_constant() || shape[1] == 0) return {};
  enum Kind { kPlain, kTransposed, kWeightGradient, kMaxPool, kAveragePool };
  const Kind kind = random_.Pick(
      {kPlain, kPlain, kPlain, kPlain, kTransposed, kWeightGradient, kMaxPool, kAveragePool});
  const bool pools = kind == kMaxPool || kind == kAveragePool;
  if (dtype == DType::kBool || (pools && !IsFloat(dtype))) return {};

  Shape window, counts;
  ops::Sliding sliding;
  for (size_t d = 2; d < shape.size(); ++d) {
    const int64_t size = random_.Pick({1, 2, 3, 3, 3, 4, 5}),
                  stride = random_.Pick({1, 1, 2, 2, 3});
    const int64_t dilation = kind == kAveragePool ? 1 : random_.Pick({1, 1, 1, 1, 2, 3});
    const int64_t padding = std::min<int64_t>(random_.Pick({0, 1, 1, 2, 4}), pools ? size / 2 : 4);
    const int64_t span = (size - 1) * dilation + 1;
    counts.push_back(kind == kTransposed ? (shape[d] - 1) * stride + span - 2 * padding
                                         : FloorDiv(shape[d] + 2 * padding - span, stride) + 1);
    if (Least(shape[d]) < 1 || Least(counts.back()) < 1) return {};
    window.emplace_back(size);
    sliding.strides.push_back(stride);
    sliding.paddings.push_back(padding);
    sliding.dilations.push_back(dilation);
  }
  const int64_t channels = shape[1].constant();
  const int64_t groups = random_.Pick<int64_t>({1, 1, 1, channels, channels, 2 - channels % 2});
  const int64_t outputs =
      groups == channels ? random_.Pick({1, 1, 1, 2, 4}) : random_.Pick({1, 3, 8, 16, 20, 33});
  if (Most(shape[0] * Product(counts) * Product(window)) * channels * outputs > kMostProducts) {
    return {};
  }
  const auto with = [](Shape leading, const Shape& image) {
    leading.insert(leading.end(), image.begin(), image.end());
    return leading;
  };
  if (kind == kMaxPool) return ops::MaxPool(graph_, x, window, sliding).values;
  if (kind == kAveragePool) {
    return ops::AveragePool(graph_, x, window, sliding, {.counts_padding = random_.Percent(50)});
  }
  if (kind == kWeightGradient) {
    const Value gradient = Factor(dtype, with({shape[0], groups * outputs}, counts));
    return ops::ConvolutionWeightGradient(graph_, x, gradient, window, sliding, groups);
  }
  const Shape leading =
      kind == kPlain ? Shape{groups * outputs, channels / groups} : Shape{channels, outputs};
  const Value weight = Factor(dtype, with(leading, window));
  std::optional<Value> bias;
  if (random_.Percent(40)) bias = NewInput(dtype, {groups * outputs}, SomeFill(dtype));
  const auto convolve = kind == kPlain ? ops::Convolution : ops::TransposedConvolution;
  return convolve(graph_, x, weight, bias, sliding, groups);
}

bool Generator::Convolutions() {
  constexpr int kMostTries = 20;
  for (int left = random_.Pick({1, 1, 2, 3}), tries = 0; left > 0 && tries < kMostTries; ++tries) {
    const Value x = Slide(pool_.back());
    if (!x.valid()) continue;
    pool_.push_back(x);
    if (random_.Percent(60)) pool_.push_back(Pointwise(x));
    --left;
  }
  for (int id = 0; id < graph_.size(); ++id) {
    if (graph_.node(id).kind == NodeKind::kContract) return true;
  }
  return false;
}

}  // namespace crossfuse::conformance
