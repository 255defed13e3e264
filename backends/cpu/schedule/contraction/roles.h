// A product's roles (section/product.h), and what the CPU needs to know of each operand's memory.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/kernel.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {

using Axes = std::vector<int>;

// Where the elements of a load are, in elements. A line is one position along m, or along n.
struct Strides {
  Expr offset, line, step;
  std::vector<Expr> batch;
};

// The same for a load that has a stride for each axis, as windows of an image do, although those of
// a role do not merge into one. `base` has no line and no step.
struct NestedStrides {
  Strides base;
  std::vector<Expr> lines, steps;
};

inline bool IsWholePages(const Expr& stride, DType dtype) {
  return stride != 0 && stride.divisor() % (kPageBytes / ByteSize(dtype)) == 0;
}

struct Operand {
  int32_t value = 0;
  int work = 0;                    // The instructions that compute an element, beside its loads.
  const Instr* load = nullptr;     // The one that varies along the most axes, if there is any.
  std::optional<Strides> strides;  // Of that load.
  bool is_load = false;            // The operand is just that load, with strides and no guard.
  // In place of `strides`, if the operand is just that load, with no guard.
  std::optional<NestedStrides> nested;
  bool along_k = false, along_lines = false;  // The load is contiguous that way.

  bool along_some_lines = false;  // Or along an axis of its lines that need not be the last.

  // It is just that load, of an f32 weight that lies as [lines / kPanelColumns, k, kPanelColumns].
  // These strides hold from one panel to the next.
  std::optional<Strides> panels;

  // As b, whether its next block is prefetched while this one is multiplied.
  bool IsPrefetched() const { return strides && strides->step == 1; }
  // Whether its lines are whole pages apart, and each is contiguous.
  bool IsPagesApart() const {
    return along_k && strides && IsWholePages(strides->line, load->dtype);
  }
  bool padded = false;  // Its lines may be read up to a whole vector.
};

struct DotRoles {
  int stage = 0;
  Axes k;
  Operand a, b;
};

struct Roles {
  const Section* section = nullptr;
  Axes batch, m, n;
  std::vector<DotRoles> dots;
  // Where the section only stores one dot, contiguously along n: the lines are m's, and steps n's.
  std::optional<Strides> output;

  Expr Count(const Axes& axes) const;
  // The row-major number of the present position.
  Expr Position(const Axes& axes) const;
};

// Unimplemented unless its dots remove only local axes, and none feeds another.
absl::Status CheckIsProduct(const Section& section);

// With `swap`, a is the second operand of the first dot.
Roles AssignRoles(const Section& section, bool swap);

// The load of an operand that varies along the most axes, if it has any.
const Instr* MainLoad(const Section& section, absl::Span<const Dependence> dependence,
                      int32_t value);

// Fills in what is known of each dot's operands, once the axes have their roles.
void DescribeOperands(Roles& roles);

}  // namespace crossfuse::cpu
