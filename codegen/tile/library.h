// A dialect's functions, as the emitter calls them.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "c/library.h"
#include "crossfuse/codegen/tile/program.h"

namespace crossfuse::tile {

using c::Value;

struct Dialect::Library {
  std::string preamble;
  c::Library functions;                              // With the scheduler's own.
  absl::flat_hash_map<std::string, int> parameters;  // How many each function takes.
  absl::Status status;
};

enum class Primitive {
#define XF_ENUMERATE(primitive, ...) primitive,
  XF_TILE_PRIMITIVES(XF_ENUMERATE) XF_TILE_MATRIX_PRIMITIVES(XF_ENUMERATE)
#undef XF_ENUMERATE
};

// The printer refuses a call whose arguments do not fit the table. T has the size of `element`.
Value Call(Primitive primitive, absl::Span<const Value> arguments = {},
           DType element = DType::kI64);

// The type that a value has in the scratchpad.
inline DType Held(DType dtype) {
  return !IsFloat(dtype) && BitWidth(dtype) <= 32 ? DType::kI32 : dtype;
}

// Such as xf_vs_add_f32, for the form "vs". Only a cast has a `result`.
std::string VectorFunction(absl::string_view form, Op op, DType dtype, DType result = {});
// Such as xf_v_widen_i8. A bool is stored as a u8.
std::string NarrowFunction(absl::string_view action, DType dtype);
std::string MultiplyFunction(DType operands);
std::string StoreSumsFunction(DType from, DType to);

// Whether each unit's table is sound, and the dialect has its functions.
absl::Status CheckMatrixUnits(const DeviceProperties& device, const Dialect::Library& library);

}  // namespace crossfuse::tile
