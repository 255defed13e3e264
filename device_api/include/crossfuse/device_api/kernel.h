// The kernel description: one fused, unscheduled kernel. It says what to compute and nothing of
// threads, tiles or vectors. It crosses the ABI as a FlatBuffer (kernel.fbs).
//
// A kernel is a list of independent sections. A section is a grid of rows (its parallel axes) by
// columns (its inner axes), a body of scalar instructions, stages that reduce over the grid, and
// stores. Softmax is:
//
//   parallel i0 < s0, inner i1 < 512
//   v0 = load b0[i0*512 + i1]
//   v1 = result 0 of stage 0          stage 0: max of v0 over each row
//   v2 = sub v0, v1
//   v3 = exp v2
//   v4 = result 0 of stage 1          stage 1: sum of v3 over each row
//   v5 = div v3, v4
//   store b1[i0*512 + i1] = v5
//
// From version 2 a section may also have local axes, which only the stages and stores that name
// them run over. A linear layer is:
//
//   parallel i0 < s0, parallel i1 < 3072, local i2 < 768
//   v0 = load b0[i0*768 + i2]
//   v1 = load b1[i1*768 + i2]
//   v2 = result 0 of stage 0          stage 0: dot of v0, v1 over i2
//   v3 = load b2[i1]
//   v4 = add v2, v3
//   store b3[i0*3072 + i1] = v4
//
// Instructions are pure, so a plugin may compute each where, when and as often as it likes.
// Indices count elements from a buffer's pointer and are never negative where their guard holds.
// Any extent may be 0 at run time, and then nothing that depends on that axis is evaluated: with
// no columns a row stage yields its identity and row stores still happen, and the reverse.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/dtype.h"
#include "crossfuse/device_api/expr.h"
#include "crossfuse/device_api/op.h"

namespace crossfuse {

inline constexpr uint32_t kKernelFormatVersion = 3;  // The newest that this library knows.
inline constexpr int kMaxAxes = 32;

// A buffer that is written overlaps no other buffer. If the kernel also loads from it (kReadWrite),
// then one section does both, at one and the same index, and every load must see the old value:
// do such a store only after the last time that the element is read for any stage or store. A
// load that feeds only row stores, or only column stores, needs only to precede those stores.
enum class Access { kRead = 1, kWrite = 2, kReadWrite = 3 };

struct Buffer {
  DType dtype = DType::kF32;
  Access access = Access::kRead;
};

// Holds where every expression is >= 0; the empty guard always holds. Pads and concatenations make
// guards that are linear in one axis, so they describe a box.
using Guard = std::vector<Expr>;

// In a kernel, f16 and bf16 are storage types: they are loaded, stored, selected, bitcast, and cast
// to and from f32, and nothing else. Every divisor within an index expression is at least 1.
struct Instr {
  enum class Kind {
    kConstant = 1,  // `literal`.
    kScalar = 2,    // The launch's scalar number `ref`.
    kIndex = 3,     // The value of `index`, as an i32 (wrapped) or an i64.
    kTest = 4,      // Whether `guard` holds, as a bool.
    kLoad = 5,      // Element `index` of buffer `ref`. Where `guard` fails: zero, and no access.
    kOp = 6,        // `op` of `operands`. A fault counts only where `guard` holds.
    // The i64 operands[0] if it is in [0, index). Otherwise 0, and a fault is flagged where `guard`
    // holds. Later expressions refer to the result as Expr::Value(this instruction, index).
    kCheckIndex = 7,
    kResult = 8,  // Result number `result` of stage `ref`. Of a sort, that for the rank `index`.
  };

  Kind kind = Kind::kConstant;
  DType dtype = DType::kF32;
  Op op = Op::kCast;
  std::vector<int32_t> operands;  // Earlier instructions.
  int32_t ref = 0;
  int32_t result = 0;
  Literal literal;
  Expr index;
  Guard guard;
  // For whoever holds the kernel to know an instruction again after rewrites. It is not serialized.
  int32_t tag = -1;
};

// Combines values over some axes. Float sums must be blocked or pairwise, and no result may vary
// from run to run or with the number of threads. In the first three kinds, the operand is any type
// but f16 and bf16, it varies along no local axis, and result 0 has its type.
struct Stage {
  enum class Kind {
    // Over the columns of each row. Results may feed later stages and any store but a column's.
    kRow = 1,
    // Over the rows of each column, in the same pass over memory: keep partial results for blocks
    // of rows, and finish afterwards. Results feed only column stores. Sum, prod, min and max.
    kColumn = 2,
    // An inclusive running value along each row, in row-major order of the inner axes. Results
    // feed only element stores. Sum, prod, min and max.
    kScan = 3,
    // Version 2. The sum over `axes` of the products of two operands, in the type that DotType
    // gives. A product need not be rounded before it is added, and a bf16 one may treat subnormal
    // numbers as zeros. The result varies along the other axes of the operands and the guard.
    kDot = 4,
    // Version 2. The same for softmax(first operand) and the second, with the softmax over `axes`.
    // The first has the result's type. A weight may be rounded to the second's type before it is
    // normalized. Result 1 is the first operand's log-sum-exp. If that is -inf, result 0 is 0.
    kSoftmaxDot = 5,
    // Version 3. Puts the columns of each row in ascending order of an i32 or i64 key, and of equal
    // keys the earlier one first. The result is the column, row-major within the inner axes, that
    // has a given rank, as an i64. That rank is a size plus the row-major position along the local
    // axes, and a row has a column for it. A row has fewer than 2^31 columns. The section has no
    // other stage, no scatter, and no store that runs along an inner axis. Only the ranks that are
    // asked for need be found:
    //
    //   parallel i0 < s0, inner i1 < 128000, local i2 < 50
    //   v0 = load b0[i0*128000 + i1]
    //   v1 = result 0 of stage 0 at rank i2        stage 0: sort of v0 along each row
    //   store for each i0 i2 b1[i0*50 + i2] = v1
    kSort = 6,
  };

  Kind kind = Kind::kRow;
  Combiner combiner = Combiner::kSum;
  // The value. For argmin and argmax a second one follows, the i64 position, which is a kIndex of
  // the inner axes; result 1 is then the winner's position. For moments, result 1 is the sum of
  // squared deviations.
  std::vector<int32_t> operands;
  // For the dots, whose combiner is kSum: the inner or local axes that it removes, and the
  // positions that have a term at all. The guard holds no Value variable.
  uint64_t axes = 0;
  Guard guard;

  bool is_dot() const { return kind == Kind::kDot || kind == Kind::kSoftmaxDot; }
};

// What a dot of these types sums in and gives: f32 for two f16, bf16 or f32, f64 for two f64, and
// i32, which wraps, for any two 8-bit integers. Nothing for other pairs.
std::optional<DType> DotType(DType a, DType b);

struct Store {
  enum class Scope {
    kElement = 1,  // Once for each row and column. The only scope where there are no inner axes.
    kRow = 2,      // Once for each row.
    kColumn = 3,   // Once for each column.
    kAxes = 4,     // Version 2. Once for each position along `axes`, which may be local ones.
  };
  // Different positions write different elements, unless `index` holds a Value variable: a scatter.
  // Where a scatter's positions collide, kAssign keeps any one value, and kCombine folds each into
  // what memory holds with `combiner` (sum, prod, min or max), rounding to the buffer's type.
  enum class Mode { kAssign = 1, kCombine = 2 };

  Scope scope = Scope::kElement;
  int32_t buffer = 0;
  Expr index;
  int32_t value = 0;  // Has the buffer's type.
  Guard guard;
  Mode mode = Mode::kAssign;
  Combiner combiner = Combiner::kSum;
  uint64_t axes = 0;
};

struct Section {
  // Axis i is Expr::Axis(i, extents[i]). The first `parallel` axes are the parallel ones, the last
  // `local` are the local ones, and the rest are inner; any group may be empty. Within each group
  // the host orders axes from the largest stride to the smallest, and merges them where every
  // access allows. The axis that is contiguous in memory is therefore the last of some group.
  std::vector<Expr> extents;
  int32_t parallel = 0;

  std::vector<Instr> body;
  std::vector<Stage> stages;  // A stage's operands come before any instruction that reads it.
  std::vector<Store> stores;
  int32_t local = 0;

  int rank() const { return static_cast<int>(extents.size()); }
  Expr axis(int i) const { return Expr::Axis(i, extents[i]); }
  // Sets of axes, as Expr::axes() gives them.
  uint64_t parallel_axes() const { return (uint64_t{1} << parallel) - 1; }
  uint64_t inner_axes() const { return grid_axes() & ~parallel_axes(); }
  uint64_t grid_axes() const { return (uint64_t{1} << (rank() - local)) - 1; }
  uint64_t local_axes() const { return ((uint64_t{1} << rank()) - 1) & ~grid_axes(); }
  Expr rows() const { return Product(absl::MakeConstSpan(extents).first(parallel)); }
  Expr columns() const {
    return Product(absl::MakeConstSpan(extents).first(rank() - local).subspan(parallel));
  }
};

struct Numerics {
  bool fast = false;           // Contraction and approximations are allowed.
  bool deterministic = false;  // Scatters too must give the same result on every run.
  bool tf32 = false;           // Version 2. A dot may round f32 operands to 11 significant bits.
  friend bool operator==(const Numerics&, const Numerics&) = default;
};

struct Kernel {
  std::vector<Expr> symbols;  // Entry i is Expr::Symbol(i, ...), with its range and divisor.
  std::vector<Buffer> buffers;
  std::vector<DType> scalars;
  std::vector<Section> sections;
  Numerics numerics;
};

// Checks types, references and scopes. It does not know how large the buffers are.
absl::Status Verify(const Kernel& kernel);

// The lowest version of the format that has all that the kernel uses, or one more than the newest
// if none has. Serialize stamps this on the bytes, so that a new version of the format leaves older
// kernels as they were, and older plugins able to read them.
uint32_t RequiredVersion(const Kernel& kernel);

// Equal kernels give equal bytes. Deserialize verifies what it reads.
std::string Serialize(const Kernel& kernel);
absl::StatusOr<Kernel> Deserialize(absl::string_view bytes);

std::string ToString(const Section& section);
std::string ToString(const Kernel& kernel);

}  // namespace crossfuse
