// A task is a tile of m by n in one matrix of the batch, and one part of k. The blocks and the
// parts of k follow from the sizes alone, and they fix the order of each sum. So m and n are cut to
// suit the threads of each launch, and no result depends on that.
#include "runtime/contraction.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/product_task.h"
#include "runtime/shares.h"

namespace crossfuse::cpu {
namespace {

constexpr int64_t kDepthUnit = 64;  // Blocks and parts of k start at whole cache lines.
// For an element of b and of a, in multiplications.
constexpr double kPackingCost = 40, kReadingCost = 10;
// For a line of the result that two threads share. Each one's prefetcher runs on into the other's
// part, and takes cache lines that the other is about to write.
constexpr double kSeamCost = 4000;
constexpr int64_t kSumsInTask = 4096;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t count, int64_t unit) { return CeilDiv(count, unit) * unit; }
Range Nth(int64_t number, int64_t size, int64_t end) {
  return {number * size, std::min(number * size + size, end)};
}

bool IsThreaded(const LaunchTable& table, absl::Span<const SizedProduct> all) {
  int64_t work = 0;
  for (const SizedProduct& s : all) work += s.work;
  return work >= table.threaded_work;
}

class Preparer {
 public:
  Preparer(const LaunchTable& table, absl::Span<const int64_t> symbols,
           std::vector<int64_t>& record)
      : table_(table), symbols_(symbols), record_(record) {}

  PreparedContractions Run() {
    std::vector<SizedPiece> pieces;
    for (const auto& piece : table_.pieces) {
      pieces.push_back(PreparePiece(table_, *piece, symbols_, record_, array_bytes_));
    }
    out_.pieces_at = Append(record_, pieces);
    std::vector<SizedProduct> all;
    for (const auto& contraction : table_.contractions) {
      all.push_back(Size(*contraction));
      all.back().pieces_at = out_.pieces_at;
    }
    out_.needs.scratch_bytes = std::max(out_.needs.scratch_bytes, array_bytes_);
    if (IsThreaded(table_, all)) out_.needs.threads = Threads::kShared;
    out_.place = Append(record_, all);
    return std::move(out_);
  }

 private:
  int64_t Value(uint32_t expr) const { return Evaluate(table_.expr_list[expr], symbols_); }

  int64_t List(const std::vector<uint32_t>& exprs) {
    const int64_t at = std::ssize(record_);
    for (uint32_t expr : exprs) record_.push_back(Value(expr));
    return at;
  }

  int64_t List(const std::vector<table::Stride>& axes) {
    const int64_t at = std::ssize(record_);
    for (const table::Stride& axis : axes) {
      record_.insert(record_.end(), {Value(axis.extent()), Value(axis.bytes())});
    }
    return at;
  }

  Source Size(const table::OperandT* operand) {
    if (!operand || operand->buffer < 0) return {};
    return {Value(operand->offset),      Value(operand->source_line), Value(operand->source_step),
            List(operand->source_batch), List(operand->lines),        List(operand->steps)};
  }

  static int64_t Reserve(int64_t& end, int64_t bytes) {
    return std::exchange(end, end + RoundUp(bytes, 64));
  }

  SizedDot Size(const table::ContractionT& t, const table::DotT& dot, int64_t parts) {
    SizedDot d{.k = Value(dot.k),
               .packs_b = dot.b->pack >= 0,
               .a = Size(dot.a.get()),
               .b = Size(dot.b.get())};
    d.part = RoundUp(CeilDiv(std::max<int64_t>(d.k, 1), parts), kDepthUnit);
    d.block =
        std::min<int64_t>(RoundUp(CeilDiv(d.part, CeilDiv(d.part, t.depth)), kDepthUnit), t.depth);
    const int64_t steps = CeilDiv(std::min(d.block, d.k), dot.group);
    d.panel_bytes = RoundUp(std::max<int64_t>(t.columns * dot.b->line, steps * dot.b->step), 64);
    return d;
  }

  SizedProduct Size(const table::ContractionT& t) {
    SizedProduct s{.batch = 1,
                   .m = Value(t.m),
                   .n = Value(t.n),
                   .parts = static_cast<int64_t>(
                       std::bit_floor<uint64_t>(std::max<int64_t>(Value(t.parts), 1))),
                   .sums_m = Value(t.sums_m),
                   .sums_n = Value(t.sums_n),
                   .sums_size = Value(t.sums_size),
                   .sum_bytes = ByteSize(DType{t.sum_type}),
                   .batch_at = List(t.batch),
                   .output = Size(t.output.get())};
    for (uint32_t extent : t.batch) s.batch *= Value(extent);
    s.panels = CeilDiv(t.whole_rows ? s.n : std::min<int64_t>(s.n, t.width), t.columns);
    std::vector<SizedDot> dots;
    for (const auto& dot : t.dots) dots.push_back(Size(t, *dot, s.parts));
    // The links of a chain take turns, and each keeps its packed b.
    int64_t scratch = std::max(array_bytes_, t.link ? out_.needs.scratch_bytes : 0), a_bytes = 0;
    PlaceB(t, s, dots, scratch);
    double work = 0;
    std::vector<int64_t>& temporaries = out_.temporaries.emplace_back(kFirstSums);
    for (size_t i = 0; i < dots.size(); ++i) {
      const table::DotT& dot = *t.dots[i];
      a_bytes = std::max<int64_t>(
          {a_bytes, dot.strip * dot.a->line, dots[i].block / dot.group * dot.a->step});
      if (!dot.a->lines.empty()) a_bytes = std::max(a_bytes, 8 * (dots[i].block + dot.strip));
      const int64_t bytes = s.sums_size * s.sum_bytes;
      dots[i].sums_at = t.epilogue >= 0 ? Reserve(scratch, bytes)
                                        : Reserve(out_.workspace_bytes, s.parts * s.batch * bytes);
      temporaries.push_back(dots[i].sums_at);
      s.terms += dots[i].k;
      // Reading an element of an operand is worth some multiplications.
      work += 1.0 * s.batch * (dots[i].k + 8) * (1.0 * s.m * s.n / 4 + 2.0 * (s.m + s.n));
    }
    s.work = static_cast<int64_t>(std::min(work, 0x1p50));
    s.a_at = Reserve(scratch, a_bytes);
    s.dots_at = Append(record_, dots);
    out_.needs.scratch_bytes = std::max(out_.needs.scratch_bytes, scratch);
    return s;
  }

  // Gives each copy of b a place of its own if all fit, and otherwise one block's room to share.
  static void PlaceB(const table::ContractionT& t, SizedProduct& s, std::vector<SizedDot>& dots,
                     int64_t& scratch) {
    int64_t end = scratch, largest = 0;
    std::vector<SizedDot> kept = dots;
    for (size_t i = 0; i < dots.size(); ++i) {
      SizedDot& d = kept[i];
      for (size_t j = 0; j < i && d.packs_b; ++j) {
        if (t.dots[j]->b->pack != t.dots[i]->b->pack) continue;
        d.b_at = kept[j].b_at;
        d.packs_b = false;
      }
      const int64_t blocks = CeilDiv(std::clamp<int64_t>(d.k, 1, d.part), d.block);
      if (d.packs_b) d.b_at = Reserve(end, blocks * s.panels * d.panel_bytes);
      largest = std::max(largest, std::min<int64_t>(s.panels, t.width / t.columns) * d.panel_bytes);
      dots[i].b_at = scratch;
    }
    s.keeps_b = end - scratch <= std::max<int64_t>(t.kept_bytes, dots.size() == 1 ? largest : 0);
    if (s.keeps_b) dots = std::move(kept);
    scratch = s.keeps_b ? end : scratch + largest;
  }

  const LaunchTable& table_;
  absl::Span<const int64_t> symbols_;
  std::vector<int64_t>& record_;
  int64_t array_bytes_ = 0;
  PreparedContractions out_;
};

// How m and n are shared out.
struct Cut {
  int64_t rows = 1, columns = 1, m_tasks = 0, n_tasks = 0, tasks = 0;
  int64_t bands = 1;     // Of m. Each has neighbouring tasks, and all of n.
  int64_t together = 1;  // So many neighbouring tasks go to one thread.

  int64_t turns() const { return tasks / together; }
};

Cut MakeCut(const table::ContractionT& t, const SizedProduct& s, int64_t m_pieces, int64_t n_pieces,
            int64_t bands = 1) {
  // Rows of whole cache lines, where a task has enough of them to round.
  const int64_t wide = std::lcm<int64_t>(t.rows, 16);
  Cut cut{CeilDiv(s.m, m_pieces), RoundUp(std::max<int64_t>(CeilDiv(s.n, n_pieces), 1), t.columns)};
  cut.rows =
      std::min<int64_t>(RoundUp(cut.rows, cut.rows >= 16 * wide ? wide : t.rows), t.task_rows);
  cut.m_tasks = CeilDiv(s.m, cut.rows);
  cut.bands = std::gcd(bands, cut.m_tasks);
  cut.n_tasks = t.whole_rows ? 1 : CeilDiv(s.n, cut.columns);
  cut.tasks = s.batch * s.parts * cut.m_tasks * cut.n_tasks;
  return cut;
}

// The cut that ends first. Each cut of m packs b once more, and each cut of n reads a once more.
Cut CutTiles(const table::ContractionT& t, const SizedProduct& s, int64_t threads) {
  const int64_t least_m = CeilDiv(s.m, t.task_rows),
                least_n = t.whole_rows ? 1 : CeilDiv(s.n, t.width);
  if (t.link || least_m * least_n * s.batch == 0) return {};
  Cut best = MakeCut(t, s, least_m, least_n);
  if (t.turns != table::Turns_None) {
    best.together = t.turns == table::Turns_All ? best.tasks : best.tasks / s.batch;
    return best;
  }
  if (threads == 1) return best;
  const int64_t sharing = CeilDiv(threads, s.batch * s.parts);  // The threads in one matrix.
  const int64_t bands = t.transposed ? 1 : sharing;
  if (best.tasks >= 4 * kTasksPerThread * threads) return best;
  // Without an epilogue, each block of k writes the result.
  const auto terms = static_cast<double>(
      std::clamp<int64_t>(s.terms, 1, t.epilogue >= 0 ? INT64_MAX : int64_t{t.depth}));
  const auto time = [&](const Cut& cut) {
    const double columns = static_cast<double>(std::min(cut.columns, s.n)),
                 rows = static_cast<double>(cut.rows);
    const double seams = t.transposed ? (cut.n_tasks < sharing) * columns
                                      : (cut.n_tasks > 1 && cut.bands < sharing) * rows;
    return CeilDiv(cut.tasks, threads) * (rows * columns + kPackingCost * columns +
                                          kReadingCost * rows + kSeamCost * seams / terms);
  };
  const int64_t most_n =
      t.whole_rows ? 1 : std::min(least_n + 2 * threads, CeilDiv(s.n, t.columns));
  for (int64_t n_pieces = least_n; n_pieces <= most_n; ++n_pieces) {
    const int64_t lines = s.batch * s.parts * n_pieces, rounds = CeilDiv(lines * least_m, threads);
    for (int64_t tasks :
         {rounds * threads, (rounds + 1) * threads, 2 * rounds * threads, 4 * rounds * threads}) {
      const Cut cut = MakeCut(t, s, tasks / lines, n_pieces, bands);
      if (time(cut) < time(best)) best = cut;
    }
  }
  // Where b stays packed, smaller tasks cost nothing, and let a fast thread help a slow one.
  const int64_t finer = std::min(kTasksPerThread * threads / best.tasks, best.rows / t.chunk);
  return s.keeps_b && finer > 1 ? MakeCut(t, s, best.m_tasks * finer, best.n_tasks, bands) : best;
}

// What threads take of a launch's products. Tasks of different products differ in size, so each
// thread's share has a like part of each:
//
//   q0 q1 q2 q3 k0 k1 v0 v1     become, for two threads,     q0 q1 k0 v0  q2 q3 k1 v1
class Turns {
 public:
  Turns(const Run& run, int64_t place)
      : all(run.At<SizedProduct>(place), run.code.table.contractions.size()),
        threads(IsThreaded(run.code.table, all) ? run.thread_count() : 1),
        shares_(threads) {
    for (size_t i = 0; i < all.size(); ++i) {
      const int64_t turns =
          cuts_.emplace_back(CutTiles(*run.code.table.contractions[i], all[i], threads)).turns();
      count_ += turns;
      shares_ = std::gcd(shares_, turns);
    }
  }

  int64_t count() const { return count_; }

  // A product, and the numbers of its tasks.
  std::pair<int, Range> Tasks(int64_t turn) const {
    const int64_t share = turn / (count_ / shares_);
    int i = 0;
    turn %= count_ / shares_;
    while (turn >= cuts_[i].turns() / shares_) turn -= cuts_[i++].turns() / shares_;
    turn += share * (cuts_[i].turns() / shares_);
    return {i, {turn * cuts_[i].together, (turn + 1) * cuts_[i].together}};
  }

  ProductTile Tile(int i, int64_t number) const {
    const Cut& cut = cuts_[i];
    const SizedProduct& s = all[i];
    // A small matrix takes little longer than the divisions below.
    if (cut.tasks == s.batch) return {i, number, 0, {0, s.m}, {0, s.n}};
    const int64_t in_band = cut.m_tasks / cut.bands, line = number / in_band;
    const int64_t band = line / cut.n_tasks, matrix = band / cut.bands;
    return {i, matrix % s.batch, matrix / s.batch,
            Nth(band % cut.bands * in_band + number % in_band, cut.rows, s.m),
            Nth(line % cut.n_tasks, cut.columns, s.n)};
  }

  const absl::Span<const SizedProduct> all;
  const int64_t threads;

 private:
  absl::InlinedVector<Cut, 4> cuts_;
  int64_t count_ = 0, shares_;
};

template <typename T>
void AddParts(char* sums, int64_t parts, int64_t part_size, Range range) {
  T* const total = reinterpret_cast<T*>(sums);
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = range.begin; i < range.end; ++i) total[i] += total[part * part_size + i];
  }
}

// Adds each later part to the first, in order.
void AddParts(Run& run, const table::ContractionT& t, const SizedProduct& s, int64_t threads) {
  const int64_t size = s.batch * s.sums_size;
  const DType type{t.sum_type};
  const auto add = type == DType::kF32   ? AddParts<float>
                   : type == DType::kF64 ? AddParts<double>
                                         : AddParts<uint32_t>;
  ShareTasks(run, CeilDiv(size, kSumsInTask), threads, [&](Task&, TaskSource next) {
    while (const std::optional<int64_t> number = next()) {
      for (const SizedDot& d : absl::MakeSpan(run.At<SizedDot>(s.dots_at), t.dots.size())) {
        add(run.workspace() + d.sums_at, s.parts, size, Nth(*number, kSumsInTask, size));
      }
    }
  });
}

}  // namespace

PreparedContractions PrepareContractions(const LaunchTable& table,
                                         absl::Span<const int64_t> symbols,
                                         std::vector<int64_t>& record) {
  return Preparer(table, symbols, record).Run();
}

void RunContractions(Run& run, int64_t place) {
  const Turns turns(run, place);
  ShareTasks(run, turns.count(), turns.threads, [&](Task& task, TaskSource next) {
    ProductTile last;
    while (const std::optional<int64_t> turn = next()) {
      const auto [i, numbers] = turns.Tasks(*turn);
      for (int64_t number = numbers.begin; number < numbers.end; ++number) {
        const ProductTile tile = turns.Tile(i, number);
        RunProductTask(run, turns.all[i], tile, std::exchange(last, tile), number, task);
      }
    }
  });
  for (size_t i = 0; i < turns.all.size(); ++i) {
    if (turns.all[i].parts > 1)
      AddParts(run, *run.code.table.contractions[i], turns.all[i], turns.threads);
  }
}

Streams FirstProductStreams(Run& run, int64_t place) {
  const Turns turns(run, place);
  const Range own = run.member->OwnShare(turns.count());
  if (turns.threads == 1 || own.size() == 0) return {};
  const auto [i, numbers] = turns.Tasks(own.begin);
  return FirstStreams(run, turns.all[i], turns.Tile(i, numbers.begin));
}

}  // namespace crossfuse::cpu
