// The code of one part of a device kernel, and what all the parts of a program share.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "c/code.h"
#include "c/library.h"
#include "c/scalar_ops.h"
#include "simt/schedule/key.h"

namespace crossfuse::simt {

using c::Intrinsic;
using c::Value;

// A value for each lane of a vector, or one value if all lanes are equal.
using Lanes = std::vector<Value>;
inline const Value& At(const Lanes& lanes, int lane) { return lanes[lanes.size() == 1 ? 0 : lane]; }

// The parameters and the workspace, which parts ask for as they are written.
struct Resources {
  // The name of a parameter. One that is made of symbols is added if it is new.
  Value Parameter(plugin::Parameter::Kind kind, int index = 0) const;
  Value Uniform(const Expr& value, c::Type type,
                plugin::Parameter::Kind kind = plugin::Parameter::Kind::kValue);
  // A pointer to fresh workspace.
  Value Allocate(DType dtype, const Expr& count);

  const Kernel& kernel;
  const c::Library& library;
  DeviceShape device;
  absl::Span<const MatrixUnit> matrix_units;
  absl::Status status;  // A part sets it if the device cannot follow the schedule.
  std::vector<plugin::Parameter> uniforms;
  Expr workspace_bytes;

  // Where the dialect can abort, a thread keeps the lowest check that failed in these variables,
  // and reports it when it ends. So a loop gains no store, call or branch, and its loads overlap.
  Value failed = c::Name(c::kU32, "failed", /*is_variable=*/true);
  Value bad_value = c::Name(c::kI64, "bad_value", /*is_variable=*/true);
  std::map<uint32_t, Value> check_sizes;  // By the value that `failed` has for the check.
};

// Code for a range of blocks.
//
// Its index arithmetic is unsigned, so that a thread beyond the grid computes a harmless index, and
// it divides by a run-time size with a multiplication.
class Part : public c::Code {
 public:
  Part(Resources& resources, int step, int threads, bool wide_indices)
      : resources(resources),
        step(step),
        threads(threads),
        index_type(wide_indices ? c::kU64 : c::kU32) {}

  Resources& resources;
  const int step;  // It runs after every part of its section with an earlier step has ended.
  const int threads;
  const c::Type index_type;
  const Value thread = c::Name(c::kU32, "thread");
  const Value block = c::Name(c::kU32, "block");  // Within the part's range.

  Expr blocks;
  int cluster = 1;
  int64_t scratch_bytes = 0;  // Of shared memory, which the part's steps take turns to use.
  Expr row_bytes;             // Of shared memory that holds rows, whose size the launch gives.

  void Barrier() { Do(c::Call({Intrinsic::kBarrier})); }
  // Pointers into those two.
  Value Scratch(c::Type type, int64_t offset, int64_t bytes);
  Value AllocateRow(DType dtype, const Expr& count);

  Value AsIndex(const Value& x) const { return c::Cast(index_type, x); }
  Value AsSigned(const Value& x) const { return c::Cast(c::Signed(index_type.bits), x); }
  Value LetIndex(const Value& x) { return Let(AsIndex(x)); }
  // An index that is made of symbols, as a constant or a parameter.
  Value Uniform(const Expr& value) { return resources.Uniform(value, index_type); }
  // The condition x < count, where values below `covered` occur.
  Value Below(const Value& x, const Expr& count, const Expr& covered) {
    return count.is_constant() && count == covered ? true : Let(x < Uniform(count));
  }
  // `variable` is asked for axes and data.
  Value Index(const Expr& e, absl::FunctionRef<Value(Var)> variable);
  // The quotient and remainder of a value that is not negative, by one made of symbols.
  std::pair<Value, Value> DivMod(const Value& x, const Expr& divisor);

 private:
  Value Quotient(const Value& x, const Expr& divisor);
  Value Sum(const Expr& e, absl::FunctionRef<Value(Var)> variable);
};

inline constexpr char kScratchArray[] = "scratch", kRowsArray[] = "rows";

}  // namespace crossfuse::simt
