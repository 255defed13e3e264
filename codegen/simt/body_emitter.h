// Writes a section's instructions at given positions of its grid. A value is written once for each
// place along the axes that it depends on, so what a row shares is computed once, and what an
// earlier pass computed in the same scope is still in its registers.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "simt/code.h"
#include "simt/index_emitter.h"
#include "simt/schedule.h"
#include "simt/section_facts.h"

namespace crossfuse::simt {

// A thread's place along some of the axes.
struct Coordinates {
  uint64_t axes = 0;
  std::string id;                    // Tells places apart.
  std::map<int, std::string> names;  // By axis: the position of the first lane.
  std::string valid;                 // The condition that the place is inside the grid.
  int vector_axis = -1;
  int lanes = 1;
  std::string vector_number;  // Within its row, if the row is kept in shared memory.
};

// A sweep keeps one place along some axes while it moves along the others.
struct Position {
  Coordinates kept;
  Coordinates swept;

  const Coordinates& vector() const { return kept.lanes > 1 ? kept : swept; }
  int lanes() const { return vector().lanes; }
  int LanesAlong(uint64_t axes) const { return axes & AxisBit(vector().vector_axis) ? lanes() : 1; }
  std::string valid() const { return Both(kept.valid, swept.valid); }
};

// Where a deferred store leaves each position's index, or -1, and value.
struct DeferredStore {
  std::string indices;
  std::string values;
};

// What the device kernels of one section share.
struct SectionContext {
  const SectionFacts& facts;
  const SectionSchedule& schedule;
  const Dialect& dialect;
  Resources& resources;
  int subgroup_width;
  int compute_units;
  // By stage: an array in the workspace for each result, with an element for each row.
  std::map<int, std::vector<std::string>> saved_results;
  std::map<int, DeferredStore> deferred_stores;
};

class BodyEmitter {
 public:
  explicit BodyEmitter(SectionContext& context);

  SectionContext& context() { return context_; }
  Code& code() { return code_; }
  IndexEmitter& index() { return index_; }

  // The place of vector number `flat` among the vectors of `axes`. The schedule's axis varies
  // fastest, and has `lanes` positions in a vector if it is among them.
  Coordinates Locate(uint64_t axes, const std::string& flat, std::string valid, int lanes);
  Expr VectorCount(uint64_t axes, int lanes) const;

  // Issues the loads that `roots` need and that wait for no other value.
  void Prefetch(const std::vector<int32_t>& roots, const Position& position);
  void Compute(const std::vector<int32_t>& roots, const Position& position);
  // Computes the part of `roots` that is the same all along `swept_axes`.
  void Hoist(const std::vector<int32_t>& roots, uint64_t swept_axes, const Position& position);
  Lanes Value(int32_t instr, const Position& position);
  void Define(int32_t instr, const Position& position, Lanes lanes);
  void DefineResult(int stage, int result, const Position& position, const Lanes& lanes);

  std::string Index(const Expr& e, const Position& position, int lane);
  std::string Address(const Site& site, const Position& position, int lane);
  std::string Holds(const Guard& guard, const Position& position, int lane);
  // The condition under which a site may touch memory, apart from the position's validity.
  std::string MayAccess(const Site& site, const Position& position, int lane);

  // From now on the load also writes to `array` in shared memory, or reads from there.
  void KeepInShared(int32_t load, std::string array, bool filled);
  bool IsInShared(int32_t load) const { return kept_.contains(load) && kept_.at(load).filled; }

 private:
  struct Kept {
    std::string array;
    bool filled = false;
  };

  const Kept* KeptAt(int32_t load, const Position& position) const;
  std::string Key(int32_t instr, const Position& position) const;
  std::string ValidAlong(uint64_t axes, const Position& position) const;
  int WidthOf(int32_t instr, const Position& position) const;
  Lanes Emit(int32_t instr, const Position& position);
  Lanes Fetch(int32_t instr, const Position& position);
  bool HasWindow(int32_t instr, const Position& position) const;
  Lanes EmitLoad(int32_t instr, const Position& position);
  Lanes EmitOp(int32_t instr, const Position& position);
  Lanes EmitCheck(int32_t instr, const Position& position);
  Lanes EmitSavedResult(int32_t instr, const Position& position);
  void FlagFault(const Instr& check, const std::string& condition, const std::string& value,
                 const Position& position, int lane);

  SectionContext& context_;
  const SectionFacts& facts_;
  const Section& section_;
  Code code_;
  IndexEmitter index_;
  std::map<int32_t, Kept> kept_;
};

}  // namespace crossfuse::simt
