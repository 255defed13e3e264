#include "simt/matrix/block_product.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace crossfuse::simt {
namespace {

using enum Direction;

constexpr int kFmaLanes = 32, kFmaLanesDown = 8;

std::string MacroName(const MatrixUnit& unit) { return "xf_" + unit.name; }

int CountRegisters(const Distribution& d, DType dtype) {
  return CountElements(d) / ElementsPerRegister(dtype);
}

// The terms that these bits step over, as a mask.
int Terms(absl::Span<const Offset> bits) {
  int terms = 0;
  for (Offset bit : bits) terms |= bit.column;
  return terms;
}

// Renumbers those terms as `first`, 2 `first` and so on, in their order.
void Renumber(std::vector<Offset>& bits, int first) {
  const unsigned terms = Terms(bits);
  for (Offset& bit : bits) {
    if (bit.column != 0) bit.column = first << std::popcount(terms & (bit.column - 1));
  }
}

}  // namespace

std::string ListRegisters(char letter, const Distribution& distribution, DType dtype) {
  std::string list;
  for (int i = 0; i < CountRegisters(distribution, dtype); ++i) {
    absl::StrAppend(&list, i == 0 ? "" : ", ", std::string(1, letter), i);
  }
  return list;
}

std::string AssignSums(const Distribution& sums, const std::string& pattern) {
  std::string text;
  for (int i = 0; i < CountElements(sums); ++i) {
    absl::StrAppend(&text, "c", i, " = ", absl::StrReplaceAll(pattern, {{"$i", absl::StrCat(i)}}),
                    "; ");
  }
  return text;
}

const MatrixUnit* FindUnit(absl::Span<const MatrixUnit> units, DType a, DType b,
                           const Numerics& numerics) {
  for (const MatrixUnit& unit : units) {
    if (unit.a_type == a && unit.b_type == b && (!unit.tf32 || numerics.tf32)) return &unit;
  }
  const bool widens = ByteSize(a) == 2 && IsFloat(a);
  return widens ? FindUnit(units, DType::kF32, DType::kF32, {}) : nullptr;
}

int WarpLanes(const MatrixUnit* unit) {
  return unit == nullptr ? kFmaLanes : 1 << unit->sums.threads.size();
}

int OwnTerms(const MatrixUnit& unit) {
  return 1 << std::popcount<unsigned>(Terms(unit.a.elements));
}

bool CanReorderTerms(const MatrixUnit& unit) {
  return Terms(unit.a.elements) == Terms(unit.b.elements);
}

bool HasRowsOfFmas(const MatrixUnit& unit) {
  const MatrixUnit fmas =
      FmaUnit(DType::kF32, WarpLanes(&unit), {unit.m, unit.n}, kAcross, kAcross);
  return std::ranges::equal(unit.sums.threads, fmas.sums.threads, {}, &Offset::row, &Offset::row);
}

// They are macros, since OpenCL C has no references.
void DefineUnits(absl::Span<const MatrixUnit> units, c::Library& library) {
  for (const MatrixUnit& unit : units) {
    library.DefineText(
        MacroName(unit),
        {absl::StrCat("#define ", MacroName(unit), "(", ListRegisters('c', unit.sums, DType::kF32),
                      ", ", ListRegisters('a', unit.a, unit.a_type), ", ",
                      ListRegisters('b', unit.b, unit.b_type), ") ", unit.instruction, "\n")});
  }
}

// A thread's lines are neighbours where those make a vector. Otherwise it reads along the terms,
// and neighbouring threads take neighbouring lines.
MatrixUnit FmaUnit(DType dtype, int lanes, Offset warp, Direction a_dense, Direction b_dense) {
  const int vector = kMaxAccessBytes / ByteSize(dtype);
  MatrixUnit unit = {.a_type = dtype, .b_type = dtype, .k = vector};
  const auto lay_out = [&](Distribution& own, Distribution& other, Direction side, Direction dense,
                           int threads) {
    const int lines = std::min(vector, Along(side, warp) / threads);
    const int thread_step = dense == kDown ? lines : 1, line_step = dense == kDown ? 1 : threads;
    AppendBits(own.threads, kDown, thread_step, thread_step * threads);
    AppendBits(own.elements, kDown, line_step, line_step * lines);
    AppendBits(own.elements, kAcross, 1, unit.k);
    AppendBits(unit.sums.threads, side, thread_step, thread_step * threads);
    AppendBits(unit.sums.elements, side, line_step, line_step * lines);
    other.threads.resize(own.threads.size());
    return lines * threads;
  };
  unit.n = lay_out(unit.b, unit.a, kAcross, b_dense, lanes / kFmaLanesDown);
  unit.m = lay_out(unit.a, unit.b, kDown, a_dense, kFmaLanesDown);
  return unit;
}

BlockProduct::BlockProduct(MatrixUnit unit, const Shape& shape)
    : unit_(std::move(unit)),
      a_(unit_.a),
      b_(unit_.b),
      sums_(unit_.sums),
      repeats_m_(shape.m / shape.warps_m / unit_.m),
      repeats_n_(shape.n / shape.warps_n / unit_.n) {
  if (shape.run != 0) {
    const int own = OwnTerms(unit_);
    repeats_k_ = shape.run / own;
    for (Distribution* d : {&a_, &b_}) {
      Renumber(d->elements, 1);
      AppendBits(d->elements, kAcross, own, shape.run);
      Renumber(d->threads, shape.run);
    }
  }
  const int warp_depth = unit_.k * repeats_k_;
  depth_ = warp_depth * shape.warps_k;
  const auto repeat = [&](Distribution& own, Distribution& other, Direction side, int lines,
                          int repeats, int total) {
    AppendBits(own.elements, kDown, lines, lines * repeats);
    AppendBits(sums_.elements, side, lines, lines * repeats);
    AppendBits(own.threads, kDown, lines * repeats, total);
    AppendBits(sums_.threads, side, lines * repeats, total);
    other.threads.resize(own.threads.size());
  };
  repeat(b_, a_, kAcross, unit_.n, repeats_n_, shape.n);
  repeat(a_, b_, kDown, unit_.m, repeats_m_, shape.m);
  for (Distribution* d : {&a_, &b_}) AppendBits(d->threads, kAcross, warp_depth, depth_);
  AppendBits(sums_.threads, kDown, shape.m, shape.m * shape.warps_k);
}

Lanes BlockProduct::Zeros(c::Code& code) const {
  Lanes sums(CountElements(sums_));
  for (Value& sum : sums) sum = code.Variable(c::Constant(c::TypeOf(sum_type()), 0));
  return sums;
}

void BlockProduct::Multiply(c::Code& code, Lanes a, Lanes b, const Lanes& sums) const {
  // The unit itself would cut the low bits off, and so turn some NaNs into infinities.
  if (unit_.tf32) {
    for (Lanes* operand : {&a, &b}) {
      for (Value& x : *operand) x = code.Let(c::Call({Intrinsic::kRoundTF32}, {x}));
    }
  }
  const auto part = [](const Lanes& all, int number, int parts) {
    return absl::MakeConstSpan(all).subspan(number * (all.size() / parts), all.size() / parts);
  };
  for (int k = 0; k < repeats_k_; ++k) {
    for (int i = 0; i < repeats_m_; ++i) {
      for (int j = 0; j < repeats_n_; ++j) {
        MultiplyOnce(code, part(a, i * repeats_k_ + k, repeats_m_ * repeats_k_),
                     part(b, j * repeats_k_ + k, repeats_n_ * repeats_k_),
                     part(sums, i * repeats_n_ + j, repeats_m_ * repeats_n_));
      }
    }
  }
}

void BlockProduct::MultiplyOnce(c::Code& code, absl::Span<const Value> a, absl::Span<const Value> b,
                                absl::Span<const Value> sums) const {
  if (!unit_.instruction.empty()) {
    Lanes arguments;
    for (absl::Span<const Value> list : {sums, a, b}) {
      arguments.insert(arguments.end(), list.begin(), list.end());
    }
    return code.Do(c::CallText(c::kVoid, MacroName(unit_), arguments));
  }
  const DType dtype = unit_.a_type;
  for (int k = 0; k < unit_.k; ++k) {
    for (int element = 0; element < sums.size(); ++element) {
      const auto [row, column] = OffsetOf(unit_.sums, element);
      const Value& x = a[ElementAt(unit_.a, {row, k}).value_or(0)];
      const Value& y = b[ElementAt(unit_.b, {column, k}).value_or(0)];
      const Value& sum = sums[element];
      code.Assign(sum, IsFloat(dtype) ? c::Apply(Op::kFma, dtype, dtype, {x, y, sum})
                                      : c::Apply(Op::kAdd, dtype, dtype,
                                                 {sum, c::Apply(Op::kMul, dtype, dtype, {x, y})}));
    }
  }
}

}  // namespace crossfuse::simt
