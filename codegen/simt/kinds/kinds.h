// The ways in which a section can be laid over the threads of a GPU. Each kind of schedule is a
// plain struct here, and has a file in this folder with its chooser and its emitter.
//
// A schedule holds every choice that depends on the sizes, the alignments or the device, so the
// generated code depends on the section and its schedule alone. For each kind:
//
//   Choose       gives the schedule at one launch's sizes, or nothing if the kind does not suit
//   VisitFields  gives the fields' names and ranges in the variant key
//   Fits         says whether a schedule that was read from a key is one that Emit can follow
//   Emit         adds the section's parts to the program
#pragma once

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "crossfuse/section/variant_key.h"
#include "simt/machine_model.h"

namespace crossfuse::simt {

class Chooser;
class SectionEmitter;
class SectionFacts;

// What every kind has. A vector is `lanes` consecutive positions along `axis`, and neighbouring
// threads take neighbouring vectors.
struct Layout {
  bool wide_indices = false;
  int threads = kBlockThreads;  // In a block.
  int axis = -1;                // Only at rank 0 is there none.
  int lanes = 1;
  // For each of SectionFacts::accesses, how many lanes share one load or store, or 0 if all read
  // the same element.
  std::vector<int> widths;
  // If not -1, rows start at any alignment. Each is cut into vectors where this access is aligned,
  // and the elements at its two ends are done one at a time.
  int peel = -1;
  // Strided or misaligned loads that cut their vectors out of aligned pieces of memory, and those
  // of them whose first element may be anywhere in a piece.
  std::vector<int> windowed, realigned;
  // If not empty, how many neighbouring lanes share each element of an access, as nibbles do.
  std::vector<int> repeats;

  int RepeatsOf(int access) const { return repeats.empty() ? 1 : repeats[access]; }
  bool peeled() const { return peel >= 0; }
  // Cuts vectors, and the accesses that serve them, down to so many lanes.
  void LimitLanes(int most);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
};

// How threads traverse rows. A team is the threads that share one row.
struct SweepSchedule {
  int team = 1;
  int unroll = 1;  // The vectors that a thread loads before it uses any.
  // The blocks for each compute unit, where blocks share out the work and leave partial results.
  int resident = kBusyThreads / kBlockThreads;
  bool prefetch = false;  // Data is asked into the cache ahead of the step or row that loads it.

  void VisitFields(FieldVisitor visit, absl::string_view prefix = "");
  bool Fits(const Layout& layout, int cluster = 1) const;
};

// The rows are empty, so stages give their identities and only the row stores happen.
struct NoColumns : Layout {
  static constexpr absl::string_view kName = "no_columns";
  void Emit(SectionEmitter& out) const;
};

// A section with no stages. Each thread takes `unroll` vectors, a block's width apart:
//
//   y[i] = f(x[i])   becomes   v = 512*block + thread;  a = x4[v];  b = x4[v + 256]
//                              y4[v] = f(a);  y4[v + 256] = f(b)
struct Map : Layout {
  static constexpr absl::string_view kName = "map";
  int unroll = 1;
  // Where `axis` is short, threads take `tile` positions along this axis before they move along any
  // other, so that loads and stores which lie in different orders both fill cache lines.
  int tile_axis = -1, tile = 1;

  static Map Choose(const Chooser& chooser, const Layout& layout);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// A map whose long rows have an odd length or stride. Teams take chunks of rows, so that each row
// can start its vectors where it is aligned:
//
//   row 0:  [0 1 2 3] [4 5 6 7] 8        row 1:  9 10 11 [12 13 14 15] 16 17
struct PeeledMap : Layout {
  static constexpr absl::string_view kName = "peeled_map";
  SweepSchedule rows;

  static std::optional<PeeledMap> Choose(const Chooser& chooser, const Layout& layout);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// A map in which some loads are dense along another axis than the stores. They pass through a
// square tile of shared memory, so that both sides are coalesced:
//
//   y[i, j] = x[j, i]   becomes   tile[i][j] = x[j, i], with threads along i;  barrier
//                                 y[i, j] = tile[i][j], with threads along j
struct Transpose : Layout {
  static constexpr absl::string_view kName = "transpose";
  int tile_axis = -1;      // Along which the tiled loads are dense.
  std::vector<int> tiled;  // Their accesses.
  int side = 2 * kBanks;   // Or half that.

  static std::optional<Transpose> Choose(const Chooser& chooser);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// A section whose only stages are over columns. Its other stores are a map.
//
//   y[j] = sum of x[i, j]   becomes   partial[chunk, j] = sum of x[i, j] for i in the chunk
//                                     and in the next device kernel, y[j] = sum of partial[:, j]
struct Columns : Layout {
  static constexpr absl::string_view kName = "columns";
  SweepSchedule columns;

  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// What the kinds below share. Column stages, if there are any, follow the rows as in Columns.
struct Rows : Layout {
  SweepSchedule rows, columns;
  // A sum of exp(x - max x) is found in the sweep that finds the maximum. It saves a sweep, which
  // is worth its rescaling unless the row is in registers.
  bool online_softmax = false;

  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts, int cluster = 1) const;
};

// A team holds its row in registers, `rows.unroll` vectors for each thread, and has no loop:
//
//   y = x - max(x)   becomes   a = x4[member];  b = x4[member + team]
//                              m = the team's maximum of max(a, b)
//                              y4[member] = a - m;  y4[member + team] = b - m
struct Registers : Rows {
  static constexpr absl::string_view kName = "registers";
  // Blocks loop over rows, and accumulate the column stages in registers as they go, so that a
  // norm's backward reads its inputs once.
  bool fuse_columns = false;

  static std::optional<Registers> Choose(const Chooser& chooser, const Layout& layout,
                                         bool fuse_columns);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// A team loops over its row once for each sweep, and reads it from memory each time:
//
//   y = x - max(x)   becomes   for v: m = max(m, x4[v]);  m = the team's maximum of m
//                              for v: y4[v] = x4[v] - m
struct Streamed : Rows {
  static constexpr absl::string_view kName = "streamed";

  static Streamed Choose(const Chooser& chooser, const Layout& layout);
  void Emit(SectionEmitter& out) const;
};

// As Streamed, but the row stays in the shared memory of a block, or of a cluster of blocks:
//
//   y = x - max(x)   becomes   for v: m = max(m, row[v] = x4[v]);  m = the team's maximum of m
//                              for v: y4[v] = row[v] - m
struct Shared : Rows {
  static constexpr absl::string_view kName = "shared";

  static std::optional<Shared> Choose(const Chooser& chooser, const Streamed& streamed);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// Rows that are too few to fill the device are cut into chunks. Each line is a device kernel:
//
//   y = x - max(x)   becomes   partial[chunk] = the maximum of x in the chunk
//                              m = the maximum of partial
//                              y = x - m in the chunk
struct Split : Rows {
  static constexpr absl::string_view kName = "split";

  // Unsplit, each row would have `cluster` blocks.
  static std::optional<Split> Choose(const Chooser& chooser, const Streamed& streamed, int cluster);
  void Emit(SectionEmitter& out) const;
};

// A section with a sort. Blocks sort runs of a row in shared memory. If the row has several, each
// later device kernel merges eight into one, and keeps only as many ranks as are asked for:
//
//   y = x[best 50 of x]   becomes   runs[block] = the best 50 of the block's 2048 keys
//                                   rank = the entries of all runs that go before runs[thread]
//                                   if rank < 50: y[rank] = x[runs[thread]]
struct Sort : Layout {
  static constexpr absl::string_view kName = "sort";
  static constexpr int kLongestRun = 2048;
  int run = kLongestRun, merges = 0;

  static Sort Choose(const Chooser& chooser, const Layout& layout);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// What the kinds for sections with dots derive from. No other kind takes such a section.
struct Contraction : Layout {};

struct Product;

// Matrix products and convolutions. A block sums a tile of m x n, `depth` terms in each step, with
// the device's matrix units or else with FMAs. The layout is that of the epilogue.
//
//   y = f(x w)   becomes   for k: x_tile = x[tile, k:k + depth];  w_tile = w[k:k + depth, tile]
//                                 sums += x_tile w_tile
//                          y[tile] = f(sums), in vectors
struct Tiles : Contraction {
  static constexpr absl::string_view kName = "tiles";
  int m = 16, n = 8, depth = 16;
  int stages = 2;                // The steps whose copies to shared memory are kept at once.
  int warps_m = 1, warps_n = 1;  // Any other warps share out the terms of each step.
  // So many blocks share a tile's terms. Their sums are added in a fixed order, by a second device
  // kernel, or else within their `cluster`.
  int split = 1;
  bool cluster = false;
  bool swap = false;    // As in Product::Read.
  bool direct = false;  // The a operands are computed in the registers that multiply them.
  // For each operand, whether its vectors go down its lines, and their lanes; and then the widths
  // of all their accesses.
  std::vector<int> operand_down, operand_lanes, operand_widths;
  int unroll = 1;  // The vectors of the epilogue that a thread loads before it uses any.

  Layout OperandLayout(const Product& product, int operand) const;
  static std::optional<Tiles> Choose(const Chooser& chooser);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// Products of a few tokens with large weights, which memory bounds. A block takes some rows of the
// weights, and its threads share out the terms. Each weight is read once, 16 bytes at a time:
//
//   y = f(norm(x) w)   becomes   for k: s += x8[k] x8[k];  s = the block's sum of s
//                                for k: sums[r] += (x8[k] rsqrt(s)) w8[row + r, k], for each r
//                                y[row + r] = f(the block's sum of sums[r])
struct Gemv : Contraction {
  static constexpr absl::string_view kName = "gemv";
  static constexpr int kMaxTokens = 8;
  bool swap = false;    // As in GemvForm::Read.
  bool unit = false;    // A matrix unit multiplies. The rest then counts warps in place of threads.
  bool across = false;  // The weights' vectors go along their rows, and not along the terms.
  bool by_tokens = false;    // Neighbouring threads store neighbouring tokens, and not rows.
  int tokens = 1, rows = 1;  // The sums that a thread has.
  int run = 1;               // The neighbouring terms that it takes in one step.
  int team = 1;              // The threads that have the same sums, over other terms.
  int unroll = 1;            // The steps that it loads before it uses any.

  static std::optional<Gemv> Choose(const Chooser& chooser);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// A chain of dots: attention, however it is written, or one of its gradients. A block keeps a tile
// of queries and walks the keys, and the scores never leave it. `lanes` are along the keys.
//
//   o = softmax(f(q k)) v   becomes   for each tile of keys:
//                                       s = f(q_tile k_tile);  m = max(m, s);  p = exp(s - m)
//                                       o = rescaled(o) + p v_tile
struct Attention : Contraction {
  static constexpr absl::string_view kName = "attention";
  static constexpr int kStep = 16;  // Operands are padded with zeros to a multiple of it.
  int queries = kStep, keys = kStep;
  int key_warps = 1;        // The warps that take other keys of the same queries.
  std::vector<int> depths;  // The terms of each score.
  int features = kStep;
  int slices =
      1;  // The blocks that share the features. Each has so many, and finds all the scores.
  // For each of AttentionForm::operands, its lanes; and those whose lanes go along their lines.
  std::vector<int> operand_lanes, transposed;
  int feature_lanes = 1;
  int stages = 1;  // The tiles of keys that are in shared memory at once.
  int parts = 1;   // The blocks that share a row's keys. A later device kernel merges their sums.
  bool skip = false;  // An earlier device kernel finds the tiles that a mask removes.
  bool pin = false;   // The compiler must finish each step of a product before it starts the next.

  int chunk() const { return features % (2 * kStep) == 0 ? 2 * kStep : kStep; }  // Of features.
  bool IsTransposed(int operand) const { return std::ranges::count(transposed, operand) != 0; }
  static std::optional<Attention> Choose(const Chooser& chooser);
  void VisitFields(FieldVisitor visit);
  bool Fits(const SectionFacts& facts) const;
  void Emit(SectionEmitter& out) const;
};

// No kind suits the section, so the device refuses the kernel and the core takes it apart.
struct Unsupported : Contraction {
  static constexpr absl::string_view kName = "unsupported";
  bool Fits(const SectionFacts&) const { return true; }
  void Emit(SectionEmitter&) const {}
};

// clang-format off
using SectionSchedule = std::variant<
    NoColumns, Map, PeeledMap, Transpose, Columns, Registers, Streamed, Shared, Split, Sort,
    Attention, Gemv, Tiles, Unsupported>;
// clang-format on

}  // namespace crossfuse::simt
