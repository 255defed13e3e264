#include "crossfuse/conformance/models.h"

#include <cmath>
#include <functional>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::conformance {
namespace {

using absl::StrCat;
using enum DType;

constexpr int kLayers = 2, kHeads = 4, kSharedHeads = 2;

// Layers, which make their own weights. A sequence is [tokens, features].
class Net {
 public:
  Net(absl::string_view name, absl::string_view about, DType dtype)
      : c{.name = StrCat("models/", name), .about = std::string(about)}, dtype(dtype) {}

  Value Input(DType type, Shape shape, absl::string_view role, std::string fill) {
    const std::string name = StrCat(role, "_", g.inputs().size());
    c.inputs[name].fill = std::move(fill);
    return g.Input(type, std::move(shape), name);
  }
  // Its outputs are half as large as its inputs, which keeps the judge's ranges from growing fast.
  Value Weight(Shape shape, const Expr& terms) {
    const double deviation = 0.5 / std::sqrt(static_cast<double>(terms.constant()));
    return Input(dtype, std::move(shape), "weight", StrCat("normal:0:", deviation));
  }
  Value Scale(Shape shape) { return Input(dtype, std::move(shape), "scale", "uniform:0.5:1.5"); }
  Value Bias(Shape shape) { return Input(dtype, std::move(shape), "bias", "normal:0:0.1"); }
  Value Tokens(int64_t count, int64_t limit) {
    return Input(kI64, {count}, "tokens", StrCat("integers:0:", limit - 1));
  }
  Value Table(int64_t rows, int64_t width) {
    return Input(dtype, {rows, width}, "table", "normal:0:1");
  }

  Value Linear(Value x, int64_t outputs) {
    const Expr inputs = g.shape(x)[1];
    const Value weight =
        bits == 0 ? Weight({outputs, inputs}, inputs) : Dequantized(outputs, inputs);
    return g.Contract(x, weight, {{}, {}, {1}, {1}}, dtype);
  }
  Value Affine(Value x, int64_t outputs) {
    const Value product = Linear(x, outputs);
    return ops::Add(g, product, Bias({outputs}));
  }
  Value RmsNorm(Value x) { return ops::RmsNorm(g, x, {1}, Scale({g.shape(x)[1]}), 1e-5).result; }
  Value LayerNorm(Value x) {
    const Value scale = Scale({g.shape(x)[1]}), bias = Bias({g.shape(x)[1]});
    return ops::Normalize(g, x, {1}, scale, bias, 1e-5).result;
  }

  // To [heads, tokens, features] and back.
  Value Split(Value x, int64_t heads) {
    const Shape shape = g.shape(x);
    return g.Permute(g.Reshape(x, {shape[0], heads, shape[1].constant() / heads}), {1, 0, 2});
  }
  Value Merge(Value x) {
    const Shape shape = g.shape(x);
    return g.Reshape(g.Permute(x, {1, 0, 2}), {shape[1], shape[0] * shape[2]});
  }

  Case c;
  Graph& g = c.graph;
  const DType dtype;
  int bits = 0;  // Of the codes of Linear's weight: 8, 4, or 0 for floats.

 private:
  // Eight bits have a scale for each row, and four have one for each group of 32.
  Value Dequantized(int64_t outputs, const Expr& inputs) {
    const double step =
        (bits == 8 ? 0.007 : 0.11) / std::sqrt(static_cast<double>(inputs.constant()));
    const std::string steps = StrCat("uniform:", step / 2, ":", step * 3 / 2);
    if (bits == 8) {
      const Value codes = g.Cast(Input(kI8, {outputs, inputs}, "codes", "bits"), dtype);
      return ops::Mul(g, codes, Input(dtype, {outputs, 1}, "step", steps));
    }
    const int64_t groups = inputs.constant() / 32;
    const Value bytes = Input(kU8, {outputs, groups, 16, 1}, "codes", "bits");
    const Value low = ops::Apply(g, Op::kAnd, {bytes, 15});
    const Value codes = g.Cat({low, ops::Apply(g, Op::kShr, {bytes, 4})}, 3);
    const Value centred = ops::Sub(g, g.Cast(g.Reshape(codes, {outputs, groups, 32}), dtype), 8);
    const Value scaled = ops::Mul(g, centred, Input(dtype, {outputs, groups, 1}, "step", steps));
    return g.Reshape(scaled, {outputs, inputs});
  }
};

Value Rotate(Graph& g, Value x, Value cosines, Value sines) {
  const int64_t half = g.shape(x)[2].constant() / 2;
  const Value turned = ops::Apply(g, Op::kNeg, {ops::Narrow(g, x, 2, half, half)});
  const Value across = ops::Mul(g, g.Cat({turned, ops::Narrow(g, x, 2, 0, half)}, 2), sines);
  return ops::Add(g, ops::Mul(g, x, cosines), across);
}

// As Llama's: RMS norms, rotary positions, shared heads and a gated feed-forward layer.
Case Decoder(int64_t width, int64_t tokens, DType dtype, bool quantized) {
  Net net(StrCat(quantized ? "quantized_decoder" : "decoder", tokens == 1 ? "_token" : "_prompt",
                 ":T=", Name(dtype)),
          "A decoder that adds tokens to its cache.", dtype);
  Graph& g = net.g;
  const int64_t features = width / kHeads, capacity = width, vocabulary = 4 * width;
  const Expr past = g.Symbol("past", 0, capacity - tokens);
  net.c.rounds = {{{"past", capacity / 2 + 1}}};
  const auto angles = [&] {
    const Value table = net.Input(dtype, {capacity, features}, "angles", "uniform:-1:1");
    return ops::Narrow(g, table, 0, past, tokens);
  };
  const auto remember = [&](Value latest) {
    const Value cache = net.Input(dtype, {kSharedHeads, capacity, features}, "cache", "normal:0:1");
    const Value updated = ops::ReplaceSlice(g, cache, latest, 1, past);
    g.Update(cache, updated);
    return ops::Narrow(g, updated, 1, 0, past + tokens);
  };
  const Value table = net.Table(vocabulary, width), cosines = angles(), sines = angles();
  Value x = g.Gather(table, {net.Tokens(tokens, vocabulary)}, {0});
  for (int layer = 0; layer < kLayers; ++layer) {
    if (quantized) net.bits = layer == 0 ? 8 : 4;
    const Value h = net.RmsNorm(x);
    const auto heads = [&](int64_t count) {
      return net.Split(net.Linear(h, count * features), count);
    };
    const Value query = Rotate(g, heads(kHeads), cosines, sines);
    const Value keys = remember(Rotate(g, heads(kSharedHeads), cosines, sines));
    const Value values = remember(heads(kSharedHeads));
    const Value mixed = ops::Attention(g, query, keys, values, {.diagonal = past}).output;
    x = ops::Add(g, x, net.Linear(net.Merge(mixed), width));
    const Value normed = net.RmsNorm(x), gate = ops::Silu(g, net.Linear(normed, 3 * width));
    x = ops::Add(g, x, net.Linear(ops::Mul(g, gate, net.Linear(normed, 3 * width)), width));
  }
  g.Output(net.Linear(net.RmsNorm(ops::Narrow(g, x, 0, tokens - 1, 1)), vocabulary));
  return net.c;
}

// As BERT's: layer norms after each residual, biases, GELU, and a mask for padding.
Case Encoder(int64_t width, DType dtype) {
  Net net(StrCat("encoder:T=", Name(dtype)), "An encoder, and the mean of its tokens.", dtype);
  Graph& g = net.g;
  const int64_t tokens = width / 4 + 5, vocabulary = 2 * width;
  const Value table = net.Table(vocabulary, width);
  const Value words = g.Gather(table, {net.Tokens(tokens, vocabulary)}, {0});
  Value x = net.LayerNorm(ops::Add(g, words, net.Table(tokens, width)));
  const Value length = net.Input(kI64, {1}, "length", StrCat("values:", tokens - 3));
  const Value mask = ops::Less(g, g.Iota({tokens}, 0), length);
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto heads = [&] { return net.Split(net.Affine(x, width), kHeads); };
    const Value query = heads(), keys = heads(), values = heads();
    const Value mixed = ops::Attention(g, query, keys, values, {.mask = mask}).output;
    x = net.LayerNorm(ops::Add(g, x, net.Affine(net.Merge(mixed), width)));
    x = net.LayerNorm(ops::Add(g, x, net.Affine(ops::Gelu(g, net.Affine(x, 4 * width)), width)));
  }
  g.Output(x);
  g.Output(ops::Mean(g, x, {0}));
  return net.c;
}

// A stem with pooling, a residual block, a depthwise separable block, and a classifier.
Case ConvolutionalNet(int64_t width) {
  Net net("convolutional:T=f32", "A classifier of images, with its batch norms folded.", kF32);
  Graph& g = net.g;
  const auto convolve = [&](Value x, int64_t outputs, int64_t side, int64_t stride = 1,
                            int64_t groups = 1) {
    const int64_t channels = g.shape(x)[1].constant() / groups;
    const Value weight = net.Weight({outputs, channels, side, side}, channels * side * side);
    const Value y = ops::Convolution(g, x, weight, std::nullopt,
                                     {{stride, stride}, {side / 2, side / 2}}, groups);
    const Value scaled = ops::Mul(g, y, net.Scale({outputs, 1, 1}));
    return ops::Add(g, scaled, net.Bias({outputs, 1, 1}));
  };
  const int64_t channels = width / 8, side = width / 4 + 14;
  Value x = net.Input(kF32, {2, 3, side, side}, "image", "normal:0:1");
  x = ops::MaxPool(g, ops::Relu(g, convolve(x, channels, 5, 2)), {3, 3}, {{2, 2}, {1, 1}}).values;
  x = ops::Relu(g, ops::Add(g, x, convolve(ops::Relu(g, convolve(x, channels, 3)), channels, 3)));
  x = ops::Silu(g, convolve(x, 4 * channels, 1));
  x = ops::Silu(g, convolve(x, 4 * channels, 3, 2, 4 * channels));
  x = ops::Mean(g, convolve(x, 2 * channels, 1), {2, 3});
  g.Output(ops::Softmax(g, net.Affine(x, 10), 1));
  return net.c;
}

// Layers that can be differentiated. Each backward also takes a step of AdamW on its weights.
class Trainer {
 public:
  struct Traced {
    Value y;
    std::function<Value(Value)> backward;  // From y's gradient to the input's.
  };

  explicit Trainer(Net& net) : net_(net), g_(net.g) {}

  Traced Linear(Value x, int64_t outputs) {
    const Value weight = net_.Weight({outputs, g_.shape(x)[1]}, g_.shape(x)[1]);
    return {g_.Contract(x, weight, {{}, {}, {1}, {1}}, kF32), [=, this](Value gradient) {
              Step(weight, g_.Contract(gradient, x, {{}, {}, {0}, {0}}, kF32));
              return g_.Matmul(gradient, weight);
            }};
  }

  Traced RmsNorm(Value x) {
    const Shape shape = g_.shape(x);
    const Value scale = net_.Scale({shape[1]});
    const Value variance = ops::Mean(g_, ops::Mul(g_, x, x), {1});
    const Value inverse =
        ops::Unreduce(g_, ops::Apply(g_, Op::kRsqrt, {ops::Add(g_, variance, 1e-5)}), shape, {1});
    const Value unit = ops::Mul(g_, x, inverse);
    return {ops::Mul(g_, unit, scale), [=, this](Value gradient) {
              Step(scale, ops::Reduce(g_, Reduction::kSum, ops::Mul(g_, gradient, unit), {0}));
              const Value d = ops::Mul(g_, gradient, scale);
              const Value along =
                  ops::Unreduce(g_, ops::Mean(g_, ops::Mul(g_, d, unit), {1}), shape, {1});
              return ops::Mul(g_, ops::Sub(g_, d, ops::Mul(g_, unit, along)), inverse);
            }};
  }

  // Of queries, keys and values that lie side by side.
  Traced CausalAttention(Value x) {
    const Value all = net_.Split(x, 3 * kHeads);
    const auto part = [&](int i) { return ops::Narrow(g_, all, 0, i * kHeads, kHeads); };
    const Value query = part(0), keys = part(1), values = part(2);
    const ops::AttentionOptions causal = {.diagonal = 0};
    const SoftmaxResults forward = ops::Attention(g_, query, keys, values, causal);
    return {net_.Merge(forward.output), [=, this](Value gradient) {
              const ops::AttentionGradients d = ops::AttentionBackward(
                  g_, net_.Split(gradient, kHeads), query, keys, values, forward, causal);
              return net_.Merge(g_.Cat({d.query, d.key, d.value}, 0));
            }};
  }

  Traced Tanh(Value x) {
    const Value y = ops::Apply(g_, Op::kTanh, {x});
    return {y, [=, this](Value d) { return ops::Mul(g_, d, ops::Sub(g_, 1, ops::Mul(g_, y, y))); }};
  }

  void Step(Value weight, Value gradient) {
    const auto average = [&](const char* fill, Value latest, double decay) {
      const Value old = net_.Input(kF32, g_.shape(weight), "moment", fill);
      const Value decayed = ops::Mul(g_, old, decay);
      const Value next = ops::Add(g_, decayed, ops::Mul(g_, latest, 1 - decay));
      g_.Update(old, next);
      return next;
    };
    const Value mean = average("normal:0:0.01", gradient, 0.9);
    const Value square = average("uniform:0.0001:0.001", ops::Mul(g_, gradient, gradient), 0.99);
    const Value spread = ops::Add(g_, ops::Apply(g_, Op::kSqrt, {square}), 1e-8);
    const Value change = ops::Mul(g_, ops::Div(g_, mean, spread), 0.01);
    g_.Update(weight, ops::Sub(g_, ops::Mul(g_, weight, 0.999), change));
  }

 private:
  Net& net_;
  Graph& g_;
};

Case TrainingStep(int64_t width) {
  Net net("training_step:T=f32", "A language model's loss, gradients and step of AdamW.", kF32);
  Graph& g = net.g;
  Trainer trainer(net);
  const int64_t tokens = width / 4 + 4, vocabulary = 2 * width;
  const Value table = net.Table(vocabulary, width), words = net.Tokens(tokens, vocabulary);
  Value x = g.Gather(table, {words}, {0});
  std::vector<std::function<Value(Value)>> tape;
  const auto apply = [&](Trainer::Traced layer) {
    x = layer.y;
    tape.push_back(std::move(layer.backward));
  };
  apply(trainer.RmsNorm(x));
  apply(trainer.Linear(x, 3 * width));
  apply(trainer.CausalAttention(x));
  apply(trainer.Linear(x, 2 * width));
  apply(trainer.Tanh(x));
  apply(trainer.Linear(x, vocabulary));

  const Value logarithms = ops::LogSoftmax(g, x, 1);
  const Value targets = g.Reshape(net.Tokens(tokens, vocabulary), {tokens, 1});
  const Value wanted = g.Cast(ops::Equal(g, g.Iota({tokens, vocabulary}, 1), targets), kF32);
  const Value sum = ops::Reduce(g, Reduction::kSum, ops::Mul(g, logarithms, wanted), {0, 1});
  g.Output(ops::Div(g, sum, -tokens));
  Value gradient = ops::Div(g, ops::Sub(g, ops::Apply(g, Op::kExp, {logarithms}), wanted), tokens);
  for (auto layer = tape.rbegin(); layer != tape.rend(); ++layer) gradient = (*layer)(gradient);
  const Value zeros = ops::Full(g, g.shape(table), 0, kF32);
  trainer.Step(table, g.Scatter(zeros, gradient, {words}, {0}, Reduction::kSum));
  return net.c;
}

}  // namespace

std::vector<Case> BuiltInModels(int64_t width) {
  return {Decoder(width, width / 4 - 3, kF32, /*quantized=*/false),
          Decoder(width, 1, kBF16, /*quantized=*/false),
          Decoder(width, 1, kF32, /*quantized=*/true),
          Encoder(width, kF32),
          ConvolutionalNet(width),
          TrainingStep(width)};
}

}  // namespace crossfuse::conformance
