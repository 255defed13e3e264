// Grows a random case. generator.cc has its sizes, inputs and outputs, generator_steps.cc the
// ops, generator_contractions.cc the products, generator_attention.cc chains of those, and
// generator_convolutions.cc the windows.
//
// The symbols' values for every round are drawn first, so each step can see the least and the most
// that a size will be, and keep the graph valid by construction.
#pragma once

#include <vector>

#include "crossfuse/conformance/fuzz.h"
#include "format/random.h"

namespace crossfuse::conformance {

class Generator {
 public:
  Generator(uint64_t seed, const FuzzOptions& options);
  Case Generate() &&;

 private:
  int64_t Least(const Expr& size) const;
  int64_t Most(const Expr& size) const;
  bool Fits(const Shape& shape) const { return Most(Product(shape)) <= max_elements_; }
  Expr NewSize(int64_t at_most);
  Shape NewShape();
  Dims SomeDims(int rank, int count);  // Ascending.
  std::vector<Expr> DenseStrides(const Shape& shape);
  DType SomeType();

  Literal SomeLiteral(DType dtype);
  std::string SomeFill(DType dtype);
  Value NewInput(DType dtype, const Shape& shape, std::string fill, bool nonzero = false);
  Value Splat(Literal literal, const Shape& shape);
  Value As(Value x, DType dtype);
  Value Recent();
  Value Leaf(DType dtype, const Shape& shape);
  Value Like(DType dtype, const Shape& shape);
  Value Index(const Shape& shape, const Expr& limit);
  void Finish();

  // Each makes a value from x, or returns an invalid one if x does not suit it.
  Value Step(Value x);
  Value Pointwise(Value x);
  Value Cast(Value x);
  Value Reduce(Value x);
  Value Scan(Value x);
  Value Sort(Value x);
  Value Reshape(Value x);
  Value Permute(Value x);
  Value Broadcast(Value x);
  Value Slice(Value x);
  Value Pad(Value x);
  Value Cat(Value x);
  Value GatherOrScatter(Value x);
  Value Materialize(Value x);
  Value Alias(Value x);
  Value Call(Value x);
  Value Contract(Value x);

  DType ContractedType();
  Expr MatrixSize(int64_t room);
  Shape MatrixShape();
  Shape PairWith(const Shape& own, ContractDims& dims);
  Value Factor(DType dtype, const Shape& shape);
  Value Dequantized(DType dtype, const Shape& shape);
  Value Shared(DType dtype, const Shape& shape);

  void Attention();

  Shape ImageShape();
  Value Slide(Value x);
  bool Convolutions();  // Whether any step was a contraction.
  Value ModifiedScores(Value x);
  Value Mask(const Shape& scores);

  Random random_;
  Case case_;
  Graph& graph_ = case_.graph;
  std::vector<std::vector<int64_t>> rounds_;
  std::vector<Value> pool_;  // The results of steps, and the inputs.
  std::vector<DType> favourites_;
  int steps_;
  int64_t max_elements_;
  int symbol_chance_;
  bool contracts_;   // It starts from matrices, and multiplies them.
  bool convolves_;   // It starts from an image, with convolutions and pooling.
  bool attends_;     // It starts with attention.
  bool sorts_;       // Many of its steps are sorts.
  bool degenerate_;  // Sizes 0 and 1 are common.
  bool whole_;       // Floats start as small integers, so that even their sums are exact.
  bool special_;     // Infinities, NaNs and the ends of ranges appear.
};

}  // namespace crossfuse::conformance
