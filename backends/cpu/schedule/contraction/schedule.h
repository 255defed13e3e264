// How a section with dots is cut into blocks. runtime/contraction.cc shows the loops.
#pragma once

#include <vector>

#include "crossfuse/section/variant_key.h"
#include "schedule/contraction/multiply.h"
#include "schedule/contraction/roles.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {

struct ContractionSchedule {
  static constexpr absl::string_view kName = "product";

  // The dot form computes a in registers as it goes, with its lanes along k, or `across` the rows.
  // In the other, the outer form, lanes run along n and a's elements are broadcast.
  bool dot_form = false, across = false;
  bool swap = false;  // As in AssignRoles.
  // The tile of sums that is held in registers.
  int rows = 1, columns = 1;
  // Each column takes so many lanes, for as many neighbours along k. Few columns then fill several
  // vectors, so that one broadcast of a serves several multiplications.
  int fold = 1;
  // The most of k, and of n, in a block of b. Such a block stays in the cache while a goes by.
  int depth = 0, width = 0;
  // The operand is copied although it could be read where it lies.
  bool pack_a = false, pack_b = false;
  // Memory bounds the outer form, so each row of a tile works through a share of the rows of a, as
  // in the dot form. That makes a few long streams.
  bool spread = false;
  // The rest of the section runs on each finished tile. Otherwise all sums go to the workspace.
  bool fused = false;
  // Tiles are too few to share out, so k is cut into parts whose sums are added afterwards.
  bool split = false;
  // A fused scatter cannot collide between two matrices of the batch, so threads may share those.
  bool disjoint = false;

  void VisitFields(FieldVisitor visit) {
    visit("dots", &dot_form);
    visit("across", &across);
    visit("swap", &swap);
    visit("rows", &rows, {.min = 1, .max = 128});
    visit("columns", &columns, {.min = 1, .max = 128});
    visit("fold", &fold, PowersOfTwo(1, 4));
    visit("depth", &depth, {.min = 4, .max = 1 << 14});
    visit("width", &width, {.min = 1, .max = 1 << 14});
    visit("pack_a", &pack_a);
    visit("pack_b", &pack_b);
    visit("spread", &spread);
    visit("fused", &fused);
    visit("split", &split);
    visit("disjoint", &disjoint);
  }
  friend bool operator==(const ContractionSchedule&, const ContractionSchedule&) = default;
};

// What a schedule implies for a section, for both the chooser's estimates and the code. It depends
// only on `dot_form`, `swap` and `fold`.
struct Contraction {
  Contraction(const Target& target, const Kernel& kernel, const Section& section,
              const ContractionSchedule& form);
  // With roles that are already assigned, and no epilogue.
  Contraction(const Target& target, Roles assigned, const ContractionSchedule& form);

  // Whether the microkernel can read the operand where it lies.
  bool CanReadA(int dot) const;
  bool CanReadB(int dot) const;
  // Whether it reads some b in panels, which a register tile must not cut.
  bool ReadsPanels(int dot) const { return roles.dots[dot].b.panels && CanReadB(dot); }
  bool FitsPanels(int columns) const;
  // Whether it writes the sums to the output, so that nothing is left for an epilogue.
  bool IsDirect(const ContractionSchedule& s) const { return s.fused && !dot_form && roles.output; }
  bool CanFold() const;
  bool CanRunAcross() const { return dot_form && multiplies[0].group == 1; }
  bool IsLegal(const ContractionSchedule& schedule) const;

  Roles roles;
  bool dot_form;
  std::vector<Multiply> multiplies;  // One for each dot.
  int lanes = 0;                     // Of a register of sums.
  int vector_columns = 0;            // The columns in one, in the outer form.
  bool reduces = false;              // The section has other stages, or stores for rows or columns.
  bool scatters = false;             // If that is fused, tiles that may collide take turns.
  bool can_fuse = false;
};

// The best schedule at these sizes, followed with `alternatives` by others that are worth timing.
std::vector<ContractionSchedule> RankContractions(const MachineModel& machine, const Kernel& kernel,
                                                  const Section& section,
                                                  absl::Span<const int64_t> symbols,
                                                  bool alternatives);

}  // namespace crossfuse::cpu
