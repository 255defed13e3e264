// Writes a section's instructions and stores at given positions of its grid. A value is written
// once for each place along the axes that it depends on, so what a row shares is computed once, and
// what an earlier sweep computed in the same scope is still in its registers.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "simt/emit/accumulator.h"
#include "simt/emit/vectors.h"

namespace crossfuse::simt {

// A thread's place along some of the axes.
struct Place {
  uint64_t axes = 0;
  int id = 0;                           // Tells places apart.
  absl::InlinedVector<Value, 4> first;  // By axis: the position of the first lane.
  Value valid = true;                   // The condition that the place is inside the grid.
  int vector_axis = -1;
  int lanes = 1;
  Value shared_vector;  // Its number among those of the row that this block has in shared memory.
};

// A sweep keeps one place along some axes while it moves along the others.
struct Position {
  Place kept, swept;

  const Place& vector() const { return kept.lanes > 1 ? kept : swept; }
  int lanes() const { return vector().lanes; }
  int LanesAlong(uint64_t axes) const { return axes & AxisBit(vector().vector_axis) ? lanes() : 1; }
  Value valid() const { return kept.valid & swept.valid; }
  Value ValidAlong(uint64_t axes) const {
    return (axes & kept.axes ? kept.valid : true) & (axes & swept.axes ? swept.valid : true);
  }
};

// The arrays in the workspace through which the device kernels of one section communicate.
struct SectionArrays {
  // By row stage, an array for each result, with an element for each row.
  std::map<int, std::vector<Value>> results;
  // By deferred store, the arrays of each position's index (or -1) and of its value.
  std::map<int, std::pair<Value, Value>> deferred;
};

class BodyEmitter {
 public:
  BodyEmitter(Part& code, const SectionFacts& facts, const Layout& layout,
              const SectionArrays& arrays)
      : code(code), facts(facts), section(facts.section()), layout(layout), arrays(arrays) {}

  Part& code;
  const SectionFacts& facts;
  const Section& section;
  const Layout& layout;
  const SectionArrays& arrays;

  // A load that is here also writes to that array in shared memory, and once that is filled, reads
  // from there.
  struct SharedRow {
    Value array;
    bool filled = false;
  };
  std::map<int32_t, SharedRow> shared_rows;

  Accumulator AccumulatorOf(int stage) const { return Accumulator(code, facts, stage); }

  // A place whose positions are yet to be set.
  Place NewPlace(uint64_t axes, Value valid, int vector_axis, int lanes);
  // The place of vector number `flat` among the vectors of `axes`. The layout's axis varies
  // fastest, and has `lanes` positions in a vector. Next come `tile` positions of `tile_axis`.
  Place Locate(uint64_t axes, Value flat, Value valid, int lanes, int tile_axis = -1, int tile = 1);
  Expr VectorCount(uint64_t axes, int lanes) const;

  void Compute(absl::Span<const int32_t> roots, const Position& position);
  Lanes Get(int32_t instr, const Position& position);
  void Define(int32_t instr, const Position& position, Lanes lanes);
  void DefineResult(int stage, int result, const Position& position, const Lanes& lanes);

  Value Index(const Expr& e, const Position& position, int lane = 0);
  Value Address(const MemoryAccess& access, const Position& position, int lane = 0);
  // The condition under which an access may touch memory, apart from the position's validity.
  Value MayAccess(const MemoryAccess& access, const Position& position, int lane = 0);

  // In loads.cc. Issues the loads that `roots` need and that wait for no other value.
  void IssueLoads(absl::Span<const int32_t> roots, const Position& position);
  // The u32 that holds one lane of a load, and the bit at which it starts, if the load takes words.
  std::optional<std::pair<Value, int>> FindInWord(int32_t load, const Position& position, int lane);
  // These two are for an array in the workspace that has an element for each position along `axes`.
  // The layout's axis varies fastest in it. Where `condition` fails, a read gives 0.
  Lanes ReadArray(const Value& array, DType dtype, uint64_t axes, const Position& position,
                  const Value& condition);
  void WriteArray(const Value& array, DType dtype, uint64_t axes, const Position& position,
                  const Value& condition, const Lanes& values);

  // In stores.cc. Computes every value before it stores any, so that loads see the old data.
  void EmitStores(const std::vector<int>& stores, const Position& position);
  // Writes the whole part that applies a deferred store, in row-major order where it collides.
  void EmitCommit(int store);

 private:
  // A load's accesses, still packed, so that nothing waits for one before the next is issued.
  struct Issued {
    Lanes packed;
    // Of a window: where the vector is wanted and was not fetched, and the bytes before it, if any.
    Value skipped, shift;
  };
  // What was made in a scope of the code, and ends with it.
  template <typename T>
  struct Scoped {
    T value;
    int scope = -1;
  };
  using Key = std::tuple<int32_t, int, int>;  // An instruction, and the places that it depends on.

  Key KeyOf(int32_t instr, const Position& position) const;
  bool IsKnown(int32_t instr, const Position& position) const;
  int WidthOf(int32_t instr, const Position& position) const;
  Value Holds(const Guard& guard, const Position& position, int lane);
  Lanes Emit(int32_t instr, const Position& position);
  Lanes EmitOp(int32_t instr, const Position& position);
  void EmitCheck(const Instr& check, const Value& fails, const Value& value,
                 const Position& position, int lane);

  Lanes EmitLoad(int32_t instr, const Position& position);
  Issued Issue(int32_t instr, const Position& position);
  Issued IssueWindow(int leader, const Position& position, const Value& wanted);
  Value CutFromWindow(int access, const Position& position, const Issued& window);
  bool HasWindow(int32_t instr, const Position& position) const;
  const SharedRow* SharedRowOf(int32_t instr, const Position& position) const;
  int ArrayWidth(DType dtype, uint64_t axes, const Position& position) const;
  Value ArrayIndex(uint64_t axes, const Position& position, int lane);
  void EmitStore(int store, const Position& position);

  absl::flat_hash_map<Key, Scoped<Lanes>> values_;
  absl::flat_hash_map<Key, Scoped<Issued>> loads_, windows_;
  int places_ = 0;
};

}  // namespace crossfuse::simt
