// The matrix unit of a device without threads, as data. It has cores of its own, which share only
// device memory with the vector cores. An operand goes from there to a staging buffer, and on to
// the unit's buffer for a or for b. The sums stay in a third buffer until they are stored.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/dtype.h"

namespace crossfuse::tile {

enum class Order { kRowMajor, kColumnMajor };

// How a matrix lies in one of the unit's buffers. It is padded to whole squares of a fractal's
// longer side, and cut into fractals, each of which is contiguous.
struct FractalLayout {
  int rows = 16, columns = 16;  // Of a fractal. Both are powers of two.
  Order fractals = Order::kRowMajor;
  Order elements = Order::kRowMajor;  // Within a fractal.
};

// sums[m, n] += a[m, k] b[k, n], in the type that DotType gives. The elements of the sums must be
// row-major, and an operand's fractal must be DeviceProperties::alignment bytes wide.
struct MatrixUnit {
  DType operands = DType::kF16;
  FractalLayout a, b, sums;
  // The longest sum that is sure to be right, if integers saturate where they should wrap.
  int64_t most_terms = INT64_MAX;
};

struct MatrixCores {
  int count = 0;
  // One core's buffers. There is one of the second size for a, and one for b.
  int staging_bytes = 0, operand_bytes = 0, sum_bytes = 0;
  std::vector<MatrixUnit> units;
};

}  // namespace crossfuse::tile
