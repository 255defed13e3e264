#include "fuzz/generator.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"

namespace crossfuse::conformance {

using absl::StrCat;

Generator::Generator(uint64_t seed, const FuzzOptions& options) : random_(seed) {
  case_.name = StrCat("fuzz/", seed);
  case_.seed = seed;
  steps_ = 1 + random_.Below(options.max_steps);
  const int scale = random_.Below(100);
  max_elements_ = std::min<int64_t>(options.max_elements, scale < 60   ? 600
                                                          : scale < 92 ? 10000
                                                                       : kNoUpperBound);
  symbol_chance_ = random_.Pick({0, 0, 40, 100});
  rounds_.resize(symbol_chance_ == 0 ? 1 : 1 + random_.Below(3));
  degenerate_ = random_.Percent(12);
  whole_ = random_.Percent(55);
  special_ = random_.Percent(15);
  favourites_ = {random_.Percent(40) ? DType::kF32 : random_.Pick(kAllDTypes)};
  favourites_.insert(favourites_.end(), {favourites_[0], random_.Pick(kAllDTypes)});
  Random kind(~seed);
  contracts_ = kind.Percent(options.contractions);
  attends_ = contracts_ && kind.Percent(options.attention);
  convolves_ = contracts_ && !attends_ && kind.Percent(options.convolutions);
  sorts_ = !contracts_ && kind.Percent(options.sorts);
  if (contracts_) {
    max_elements_ = std::min<int64_t>(options.max_elements, scale < 75 ? 20000 : 100000);
    favourites_[0] = favourites_[1] = ContractedType();
  }
}

int64_t Generator::Least(const Expr& size) const {
  int64_t least = kNoUpperBound;
  for (const auto& round : rounds_) least = std::min(least, Evaluate(size, round));
  return least;
}

int64_t Generator::Most(const Expr& size) const { return -Least(-size); }

Expr Generator::NewSize(int64_t at_most) {
  const auto draw = [&]() -> int64_t {
    if (degenerate_ && random_.Percent(40)) return random_.Below(2);
    int64_t size = random_.Between(std::max<int64_t>(at_most / 3, 1), at_most);
    if (random_.Percent(45)) {
      size = static_cast<int64_t>(std::bit_floor<uint64_t>(size)) + random_.Pick({0, 0, 0, 1, -1});
    }
    return std::clamp<int64_t>(size, 1, at_most);
  };
  if (!random_.Percent(symbol_chance_)) return draw();
  if (!graph_.symbols().empty() && random_.Percent(25)) {
    const Expr old = random_.Pick(graph_.symbols()).expr * random_.Pick({1, 1, 2, 3});
    if (Most(old) <= at_most) return old;
  }
  int64_t least = 2;
  for (auto& round : rounds_) least = std::min(least, round.emplace_back(draw()));
  return graph_.Symbol(StrCat("n", graph_.symbols().size()), random_.Percent(50) ? least : 0);
}

Shape Generator::NewShape() {
  Shape shape(random_.Pick({0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5}));
  int64_t room = std::max<int64_t>(max_elements_ / 2, 1);
  int left = static_cast<int>(shape.size());
  for (const int d : random_.Permutation<int>(left)) {
    const double share = --left == 0 ? 1 : 2 * random_.Unit() / (left + 1);
    shape[d] = NewSize(std::clamp<int64_t>(std::llround(std::pow(room, share)), 1, room));
    room /= std::max<int64_t>(Most(shape[d]), 1);
  }
  return shape;
}

Dims Generator::SomeDims(int rank, int count) {
  Dims dims = random_.Permutation<int>(rank);
  dims.resize(count);
  absl::c_sort(dims);
  return dims;
}

std::vector<Expr> Generator::DenseStrides(const Shape& shape) {
  std::vector<Expr> strides(shape.size());
  Expr extent = 1;
  for (const int d : random_.Permutation<int>(static_cast<int>(shape.size()))) {
    strides[d] = extent;
    extent = extent * shape[d];
  }
  return strides;
}

DType Generator::SomeType() {
  return random_.Percent(80) ? random_.Pick(favourites_) : random_.Pick(kAllDTypes);
}

Literal Generator::SomeLiteral(DType dtype) {
  if (special_ && random_.Percent(30)) {
    return random_.Pick({Literal::Lowest(dtype), Literal::Highest(dtype),
                         Literal::FromDouble(dtype, NAN), Literal::FromDouble(dtype, -0.0)});
  }
  if (IsFloat(dtype) && !whole_ && random_.Percent(50)) {
    return Literal::FromDouble(dtype, 4 * random_.Unit() - 2);
  }
  return Literal::FromInt(dtype, random_.Pick({0, 0, 1, 1, -1, 2, 3, 4, -5, 8}));
}

std::string Generator::SomeFill(DType dtype) {
  if (special_ && random_.Percent(50)) return "special";
  if (dtype == DType::kBool) return "";
  if (!IsFloat(dtype)) return random_.Pick({"", "integers:-9:9", "integers:0:3"});
  if (whole_) return random_.Pick({"integers:-4:4", "integers:-4:4", "integers:1:3"});
  return random_.Pick({"", "", "uniform:0.5:2", "uniform:-1:1"});
}

Value Generator::NewInput(DType dtype, const Shape& shape, std::string fill, bool nonzero) {
  const std::string name = StrCat("x", graph_.inputs().size());
  InputSpec& spec = case_.inputs[name] = {.fill = std::move(fill), .nonzero = nonzero};
  const int rank = static_cast<int>(shape.size());
  if (random_.Percent(25)) spec.offset = random_.Pick({1, 2, 3, 4, 8});
  if (rank > 1 && random_.Percent(25)) spec.order = random_.Permutation<int64_t>(rank);
  if (rank > 0 && random_.Percent(20)) {
    spec.steps.assign(rank, 1);
    spec.steps[random_.Below(rank)] = random_.Pick({0, 2, 3});
  }
  if (rank > 1 && random_.Percent(15)) {
    spec.gaps.assign(rank, 0);
    spec.gaps[random_.Below(rank)] = random_.Pick({1, 3, 8});
  }
  if (rank > 1 && random_.Percent(3)) {  // Windows that overlap.
    spec = {.fill = spec.fill, .nonzero = nonzero};
    for (int d = 0; d < rank; ++d) spec.strides.push_back(random_.Between(1, 3));
  }
  return graph_.Input(dtype, shape, name);
}

Value Generator::Splat(Literal literal, const Shape& shape) {
  const Value constant = graph_.Constant(literal);
  return shape.empty() ? constant : graph_.Broadcast(constant, shape, {});
}

Value Generator::As(Value x, DType dtype) {
  return graph_.dtype(x) == dtype ? x : graph_.Cast(x, dtype);
}

Value Generator::Recent() {
  if (random_.Percent(4)) {
    const DType dtype = SomeType();
    const Shape shape = NewShape();
    pool_.push_back(NewInput(dtype, shape, SomeFill(dtype)));
  }
  return random_.Percent(65) ? pool_.back() : random_.Pick(pool_);
}

Value Generator::Leaf(DType dtype, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  const int choice = random_.Below(100);
  if (choice < 20) return Splat(SomeLiteral(dtype), shape);
  if (choice < 28) {
    const std::string name = StrCat("s", graph_.scalars().size());
    case_.inputs[name].fill = SomeFill(dtype);
    return graph_.Broadcast(graph_.Scalar(dtype, name), shape, {});
  }
  if (choice < 34 && rank > 0) return As(graph_.Iota(shape, random_.Below(rank)), dtype);
  if (choice < 38 && rank > 0) {
    return graph_.Broadcast(As(graph_.Size(random_.Pick(shape)), dtype), shape, {});
  }
  if (choice < 60 && rank > 0) {
    const Dims dims = SomeDims(rank, random_.Below(rank + 1));
    Shape part;
    for (const int d : dims) part.push_back(random_.Percent(20) ? Expr(1) : shape[d]);
    return graph_.Broadcast(NewInput(dtype, part, SomeFill(dtype)), shape, dims);
  }
  return NewInput(dtype, shape, SomeFill(dtype));
}

// Prefers what the graph already has, since values with several users are what make fusion hard.
Value Generator::Like(DType dtype, const Shape& shape) {
  for (int tries = random_.Percent(70) ? 6 : 0; tries > 0; --tries) {
    const Value x = random_.Pick(pool_);
    const Shape has = graph_.shape(x);
    if (has == shape) return As(x, dtype);
    if (Product(has) == Product(shape)) return As(graph_.Reshape(x, shape), dtype);
    Dims dims;
    for (int d = 0; d < shape.size() && dims.size() < has.size(); ++d) {
      if (shape[d] == has[dims.size()]) dims.push_back(d);
    }
    if (dims.size() == has.size()) return graph_.Broadcast(As(x, dtype), shape, dims);
  }
  return Leaf(dtype, shape);
}

Value Generator::Index(const Shape& shape, const Expr& limit) {
  if (random_.Percent(60)) {
    return NewInput(DType::kI64, shape, StrCat("integers:0:", Least(limit) - 1));
  }
  const Value any = Like(DType::kI64, shape);
  const Value mask = Splat(Literal::FromInt(DType::kI64, 0xFFFFFFFFFF), shape);
  const Value positive = graph_.Pointwise(Op::kAnd, {any, mask});
  return graph_.Pointwise(Op::kRem, {positive, graph_.Broadcast(graph_.Size(limit), shape, {})});
}

void Generator::Finish() {
  const std::vector<Value> inputs = graph_.inputs();
  for (int chance = random_.Percent(20) ? 40 : 0; const Value input : inputs) {
    const Node node = graph_.node(input);
    const InputSpec& spec = case_.inputs[node.name];
    const bool overlaps = !spec.strides.empty() || absl::c_linear_search(spec.steps, 0);
    if (!random_.Percent(chance) || overlaps) continue;
    graph_.Update(input, Like(node.dtype, node.shape));
  }
  std::vector<bool> used(graph_.size(), false);
  for (int id = 0; id < graph_.size(); ++id) {
    for (const Value operand : graph_.node(id).operands) used[operand.id] = true;
  }
  for (const Value x : pool_) {
    if (x != pool_.back() && !random_.Percent(used[x.id] ? 8 : 90)) continue;
    graph_.Output(random_.Percent(12) ? Materialize(x) : x);
  }
}

Case Generator::Generate() && {
  const Shape shape = convolves_ ? ImageShape() : contracts_ ? MatrixShape() : NewShape();
  pool_.push_back(NewInput(favourites_[0], shape, SomeFill(favourites_[0])));
  if (attends_) Attention();
  // Where an image was only pooled, a plain product follows.
  if (attends_ || (convolves_ && Convolutions())) {
    steps_ /= 3;
    contracts_ = false;
  }
  // Early, since other steps tend to leave less to multiply.
  const int first_product = contracts_ ? std::min(steps_ - 1, random_.Pick({0, 0, 0, 1, 1, 2})) : 0;
  for (int done = 0; done < steps_ && graph_.status().ok();) {
    const bool multiplies = contracts_ && (done == first_product || random_.Percent(12));
    const Value x = multiplies ? Contract(Recent()) : Step(Recent());
    if (!x.valid()) continue;
    pool_.push_back(x);
    ++done;
  }
  Finish();
  case_.rounds.clear();
  for (const std::vector<int64_t>& values : rounds_) {
    Round& round = case_.rounds.emplace_back();
    for (size_t i = 0; i < values.size(); ++i) round[graph_.symbols()[i].name] = values[i];
  }
  return std::move(case_);
}

Case RandomCase(uint64_t seed, const FuzzOptions& options) {
  return Generator(seed, options).Generate();
}

}  // namespace crossfuse::conformance
