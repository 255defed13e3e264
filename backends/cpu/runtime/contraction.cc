// A task is a tile of m by n in one matrix of the batch, and one part of k:
//
//   for each dot, and each block of k:
//     pack the block of b into panels, one for each register tile's columns
//     for each chunk of rows:
//       for each strip of the chunk: pack it; for each panel: sums += strip x panel
//       after the last block of the last dot: run the epilogue on the chunk
//
// The block of b stays in the second-level cache while a goes by. An operand that the microkernel
// can read where it lies is not packed. Where many tasks would pack the same b, a step before them
// packs it once, into the workspace.
//
// The blocks and the parts of k follow from the sizes alone, and they fix the order of each sum.
// So m and n are cut to suit the threads, and no result depends on that.
#include "runtime/contraction.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/pieces.h"

namespace crossfuse::cpu {
namespace {

constexpr int64_t kTasksPerThread = 4;
// A task with so many rows packs b in a small share of its time.
constexpr int64_t kRowsToPackAlone = 720;
constexpr int64_t kSumsInTask = 4096;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t count, int64_t unit) { return CeilDiv(count, unit) * unit; }
Range Nth(int64_t number, int64_t size, int64_t end) {
  return {number * size, std::min(number * size + size, end)};
}

// In bytes.
struct Source {
  int64_t offset, line, step, batch_at;
};

struct SizedDot {
  int64_t k, block, blocks;
  int64_t panel_bytes;
  int64_t shared_at;   // Where all of b is packed in the workspace, or -1.
  int64_t packs;       // It is the first dot with that copy of b.
  int64_t sums_at;     // In the workspace, or in the scratch memory if the epilogue is fused.
  Source a, b;
};

struct Sized {
  int64_t batch, m, n, parts;
  int64_t sums_m, sums_n, sums_size, sum_bytes;
  int64_t work;
  int64_t a_at, b_at;  // In the scratch memory.
  int64_t batch_at, dots_at, pieces_at;
};

// How m and n are shared out.
struct Cut {
  int64_t rows = 1, columns = 1, m_tasks = 0, n_tasks = 0, tasks = 0;
  bool shares_b() const { return m_tasks > 1 && rows < kRowsToPackAlone; }
};

Cut CutTiles(const table::ContractionT& t, const Sized& s, int64_t threads) {
  // Rows of whole cache lines, where a task has enough of them to round.
  const int64_t wide = std::lcm<int64_t>(t.rows, 16);
  int64_t m_pieces = CeilDiv(s.m, t.task_rows), n_pieces = CeilDiv(s.n, t.width);
  if (t.whole_rows) n_pieces = 1;
  if (m_pieces * n_pieces * s.batch == 0) return {};
  for (;;) {
    Cut cut{CeilDiv(s.m, m_pieces), RoundUp(std::max<int64_t>(CeilDiv(s.n, n_pieces), 1), t.columns)};
    cut.rows = std::min<int64_t>(RoundUp(cut.rows, cut.rows >= 4 * wide ? wide : t.rows), t.task_rows);
    cut.m_tasks = CeilDiv(s.m, cut.rows);
    cut.n_tasks = t.whole_rows ? 1 : CeilDiv(s.n, cut.columns);
    cut.tasks = s.batch * s.parts * cut.m_tasks * cut.n_tasks;
    const bool cuts_m = cut.rows > t.rows, cuts_n = cut.columns > t.columns && !t.whole_rows;
    const int64_t enough = (cut.tasks % threads == 0 ? 1 : 2) * kTasksPerThread * threads;
    if (threads == 1 || cut.tasks >= enough || (!cuts_m && !cuts_n)) return cut;
    ++(cuts_n && (!cuts_m || cut.columns > 2 * cut.rows) ? n_pieces : m_pieces);
  }
}

class Preparer {
 public:
  Preparer(const LaunchTable& table, absl::Span<const int64_t> symbols, int threads,
           std::vector<int64_t>& record)
      : table_(table), symbols_(symbols), threads_(threads), record_(record) {}

  PreparedContractions Run() {
    std::vector<SizedPiece> pieces;
    for (const auto& piece : table_.pieces) {
      pieces.push_back(PreparePiece(table_, *piece, symbols_, record_, array_bytes_));
    }
    const int64_t pieces_at = Append(record_, pieces);
    std::vector<Sized> all;
    for (const auto& contraction : table_.contractions) {
      all.push_back(Size(*contraction));
      all.back().pieces_at = pieces_at;
    }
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

  Source Size(const table::OperandT& operand) {
    if (operand.buffer < 0) return {};
    return {Value(operand.offset), Value(operand.source_line), Value(operand.source_step),
            List(operand.source_batch)};
  }

  static int64_t Reserve(int64_t& end, int64_t bytes) {
    return std::exchange(end, end + RoundUp(bytes, 64));
  }

  Sized Size(const table::ContractionT& t) {
    Sized s{1, Value(t.m), Value(t.n), Value(t.parts), Value(t.sums_m), Value(t.sums_n),
            Value(t.sums_size), ByteSize(DType{t.sum_type})};
    for (uint32_t extent : t.batch) s.batch *= Value(extent);
    s.batch_at = List(t.batch);
    const bool shares_b = CutTiles(t, s, threads_).shares_b();
    const int64_t panels = CeilDiv(s.n, t.columns), matrix_bytes = s.sums_size * s.sum_bytes;
    int64_t scratch = array_bytes_, a_bytes = 0, b_bytes = 0;
    double work = 0;
    std::vector<SizedDot> dots;
    std::vector<int64_t>& temporaries = out_.temporaries.emplace_back(kFirstSums);
    for (const auto& dot : t.dots) {
      SizedDot d{.k = Value(dot->k), .shared_at = -1, .a = Size(*dot->a), .b = Size(*dot->b)};
      const int64_t even = CeilDiv(std::max<int64_t>(d.k, 1), CeilDiv(std::max<int64_t>(d.k, 1), t.depth));
      d.block = std::min<int64_t>(RoundUp(even, 64), t.depth);
      d.blocks = CeilDiv(d.k, d.block);
      const int64_t steps = d.block / dot->group;
      d.panel_bytes = RoundUp(std::max<int64_t>(t.columns * dot->b->line, steps * dot->b->step), 64);
      a_bytes = std::max<int64_t>({a_bytes, dot->strip * dot->a->line, steps * dot->a->step});
      b_bytes = std::max(b_bytes, std::min<int64_t>(panels, t.width / t.columns) * d.panel_bytes);
      for (size_t i = 0; i < dots.size(); ++i) {
        if (t.dots[i]->b->pack == dot->b->pack) d.shared_at = dots[i].shared_at;
      }
      d.packs = shares_b && dot->b->pack >= 0 && d.shared_at < 0;
      if (d.packs) {
        d.shared_at = Reserve(out_.workspace_bytes, s.batch * d.blocks * panels * d.panel_bytes);
      }
      d.sums_at = t.epilogue >= 0 ? Reserve(scratch, matrix_bytes)
                                  : Reserve(out_.workspace_bytes, s.parts * s.batch * matrix_bytes);
      temporaries.push_back(d.sums_at);
      // Reading an element of an operand is worth some multiplications.
      work += 1.0 * s.batch * (d.k + 8) * (1.0 * s.m * s.n / 4 + 2.0 * (s.m + s.n));
      dots.push_back(d);
    }
    s.work = static_cast<int64_t>(std::min(work, 0x1p50));
    s.a_at = Reserve(scratch, a_bytes);
    s.b_at = Reserve(scratch, b_bytes);
    s.dots_at = Append(record_, dots);
    out_.scratch_bytes = std::max(out_.scratch_bytes, scratch);
    return s;
  }

  const LaunchTable& table_;
  absl::Span<const int64_t> symbols_;
  const int threads_;
  std::vector<int64_t>& record_;
  int64_t array_bytes_ = 0;
  PreparedContractions out_;
};

template <typename T>
void AddParts(char* sums, int64_t parts, int64_t part_size, Range range) {
  T* const total = reinterpret_cast<T*>(sums);
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = range.begin; i < range.end; ++i) total[i] += total[part * part_size + i];
  }
}

enum Step { kPackShared, kMultiply, kAddParts, kSteps };

// One contraction in one launch.
class Product {
 public:
  Product(Run& run, int number, const Sized& sized, int64_t threads)
      : run_(&run),
        t_(run.code.table.contractions[number].get()),
        s_(&sized),
        dots_(run.At<SizedDot>(sized.dots_at), t_->dots.size()),
        microkernels_(run.code.microkernels[number].data()),
        cut_(CutTiles(*t_, sized, threads)),
        panels_(CeilDiv(sized.n, t_->columns)) {}

  int64_t CountTasks(Step step) const {
    if (step == kMultiply || cut_.tasks == 0) return cut_.tasks;
    if (step == kAddParts) return s_->parts > 1 ? CeilDiv(s_->batch * s_->sums_size, kSumsInTask) : 0;
    int64_t tasks = 0;
    for (const SizedDot& d : dots_) tasks += CountPackings(d);
    return tasks;
  }

  void RunTask(Step step, int64_t number, Task& task) const {
    if (step == kAddParts) return AddUp(number);
    Worker worker{*this, task, number};
    step == kMultiply ? worker.Multiply() : worker.PackShared();
  }

 private:
  bool IsShared(const SizedDot& d) const { return d.shared_at >= 0 && cut_.shares_b(); }

  // A task packs one block of b, or one panel of it if the panel's lines lie along k.
  int64_t PanelsInPacking(const SizedDot& d) const {
    return d.b.line > d.b.step ? 1 : t_->width / t_->columns;
  }
  int64_t CountPackings(const SizedDot& d) const {
    return d.packs && IsShared(d) ? s_->batch * d.blocks * CeilDiv(panels_, PanelsInPacking(d)) : 0;
  }

  void AddUp(int64_t number) const {
    const int64_t size = s_->batch * s_->sums_size;
    const DType type{t_->sum_type};
    const auto add = type == DType::kF32   ? AddParts<float>
                     : type == DType::kF64 ? AddParts<double>
                                           : AddParts<uint32_t>;
    for (const SizedDot& d : dots_) {
      add(run_->workspace() + d.sums_at, s_->parts, size, Nth(number, kSumsInTask, size));
    }
  }

  // One task.
  struct Worker {
    const Product& p;
    Task& task;
    const int64_t number;
    const table::ContractionT& t = *p.t_;
    const Sized& s = *p.s_;
    int64_t batch = 0;
    absl::InlinedVector<xf_pointer, 16> temporaries =
        absl::InlinedVector<xf_pointer, 16>(kFirstSums + p.dots_.size());

    void Call(int piece, Range m, Range n, Range k) {
      RunPiece(*p.run_, *p.run_->code.table.pieces[piece], p.run_->At<SizedPiece>(s.pieces_at)[piece],
               {Range{batch, batch + 1}, m, n, k}, temporaries.data(), task, t.section, number);
    }

    // An element of the operand's main load, in this task's matrix.
    const char* Locate(const table::OperandT& operand, const Source& source, int64_t line,
                       int64_t k) const {
      const xf_pointer buffer = p.run_->args.buffers[operand.buffer];
      int64_t offset = buffer.offset + source.offset + line * source.line + k * source.step;
      int64_t rest = batch;
      for (int64_t i = std::ssize(t.batch) - 1; i >= 0; --i) {
        const int64_t extent = p.run_->At(s.batch_at)[i];
        offset += rest % extent * p.run_->At(source.batch_at)[i];
        rest /= extent;
      }
      return static_cast<const char*>(buffer.base) + offset;
    }

    char* SharedPanel(const SizedDot& d, int64_t block, int64_t panel) const {
      return p.run_->workspace() + d.shared_at +
             ((batch * d.blocks + block) * p.panels_ + panel) * d.panel_bytes;
    }

    void PackB(int i, char* panels, Range n, Range k) {
      const table::DotT& dot = *t.dots[i];
      const SizedDot& d = p.dots_[i];
      // Whatever lay beyond the last column could be slow to multiply.
      if (n.size() % t.columns != 0) {
        std::memset(panels + n.size() / t.columns * d.panel_bytes, 0, d.panel_bytes);
      }
      // Lines that run across the panels are read a few at a time, from end to end.
      const table::PieceT& piece = *p.run_->code.table.pieces[dot.b->pack];
      const int64_t lines = piece.roles[kRoleN]->tile < t.columns ? k.size() : piece.roles[kRoleK]->tile * int64_t{piece.k_unit};
      for (int64_t from = k.begin; from < k.end; from += lines) {
        char* panel = panels;
        for (int64_t column = n.begin; column < n.end; column += t.columns, panel += d.panel_bytes) {
          temporaries[kPackedB] = {panel, -column * dot.b->line - k.begin / dot.group * dot.b->step};
          Call(dot.b->pack, {}, {column, std::min(column + t.columns, n.end)},
               {from, std::min(from + lines, k.end)});
        }
      }
    }

    void PackShared() {
      int64_t rest = number;
      int i = 0;
      while (rest >= p.CountPackings(p.dots_[i])) rest -= p.CountPackings(p.dots_[i++]);
      const SizedDot& d = p.dots_[i];
      const int64_t size = p.PanelsInPacking(d), groups = CeilDiv(p.panels_, size);
      const int64_t group = rest / d.blocks % groups, block = rest % d.blocks;
      batch = rest / d.blocks / groups;
      PackB(i, SharedPanel(d, block, group * size), Nth(group, size * t.columns, s.n),
            Nth(block, d.block, d.k));
    }

    void Multiply() {
      const Cut& cut = p.cut_;
      const int64_t tile = number % (cut.m_tasks * cut.n_tasks);
      const int64_t matrix = number / (cut.m_tasks * cut.n_tasks), part = matrix / s.batch;
      batch = matrix % s.batch;
      const Range m = Nth(tile % cut.m_tasks, cut.rows, s.m);
      const Range n = Nth(tile / cut.m_tasks, cut.columns, s.n);
      const bool fused = t.epilogue >= 0;
      const int last = static_cast<int>(p.dots_.size()) - 1;
      // With one block, each chunk's sums can replace those of the chunk before.
      const bool reuses = fused && last == 0 && p.dots_[0].blocks <= 1 && n.size() <= t.width;
      const auto place_sums = [&](int64_t first_row) {
        for (int i = 0; i <= last; ++i) {
          const int64_t start = fused ? -first_row * s.sums_m - n.begin * s.sums_n : matrix * s.sums_size;
          temporaries[kFirstSums + i] = {(fused ? task.scratch : task.workspace) + p.dots_[i].sums_at,
                                         start * s.sum_bytes};
        }
      };
      place_sums(m.begin);
      // With no columns or no terms, each loop still runs once, for the sake of the epilogue.
      for (int64_t column = n.begin; column == n.begin || column < n.end; column += t.width) {
        const Range columns = {column, std::min(column + t.width, n.end)};
        for (int i = 0; i <= last; ++i) {
          const SizedDot& d = p.dots_[i];
          const Range blocks = {d.blocks * part / s.parts, d.blocks * (part + 1) / s.parts};
          for (int64_t block = blocks.begin; block == blocks.begin || block < blocks.end; ++block) {
            const Range k = block < blocks.end ? Nth(block, d.block, d.k) : Range{0, 0};
            const bool finishes = fused && columns.end == n.end && i == last && block + 1 >= blocks.end;
            Block operands = FindB(i, columns, k, block);
            operands.accumulate = block > blocks.begin;
            for (int64_t row = m.begin; row < m.end; row += t.chunk) {
              const Range chunk = {row, std::min(row + t.chunk, m.end)};
              if (reuses) place_sums(row);
              if (columns.size() > 0) MultiplyChunk(i, operands, chunk, columns, k);
              if (finishes) Call(t.epilogue, chunk, n, {});
            }
          }
        }
      }
    }

    Block FindB(int i, Range n, Range k, int64_t block) {
      const table::DotT& dot = *t.dots[i];
      const SizedDot& d = p.dots_[i];
      Block b{.columns = n.size(),
              .steps = CeilDiv(k.size(), dot.group),
              .b_step = dot.b->step,
              .b_panel = d.panel_bytes,
              .sums_line = s.sums_m * s.sum_bytes};
      if (k.size() == 0 || n.size() == 0) return b;
      if (dot.b->pack < 0) {
        b.b = Locate(*dot.b, d.b, n.begin, k.begin);
        b.b_step = d.b.step;
        b.b_panel = t.columns * d.b.line;
      } else if (p.IsShared(d)) {
        b.b = SharedPanel(d, block, n.begin / t.columns);
      } else {
        PackB(i, task.scratch + s.b_at, n, k);
        b.b = task.scratch + s.b_at;
      }
      return b;
    }

    char* Sums(int i, int64_t row, int64_t column) const {
      const xf_pointer sums = temporaries[kFirstSums + i];
      return static_cast<char*>(sums.base) +
             (sums.offset + (row * s.sums_m + column * s.sums_n) * s.sum_bytes);
    }

    void MultiplyChunk(int i, const Block& block, Range m, Range n, Range k) {
      const table::DotT& dot = *t.dots[i];
      if (dot.piece >= 0 && !block.accumulate) {
        for (int64_t column = 0; column < RoundUp(n.size(), t.columns); ++column) {
          std::memset(Sums(i, m.begin, n.begin + column), 0, m.size() * s.sum_bytes);
        }
      }
      const int64_t strip = dot.piece >= 0 && n.size() <= t.columns ? t.chunk : dot.strip;
      for (int64_t row = m.begin; row < m.end; row += strip) {
        const Range rows = {row, std::min(row + strip, m.end)};
        dot.piece >= 0 ? DotForm(i, block, rows, n, k) : OuterForm(i, block, rows, n, k);
      }
    }

    void DotForm(int i, const Block& block, Range m, Range n, Range k) {
      const table::DotT& dot = *t.dots[i];
      const xf_pointer sums = temporaries[kFirstSums + i];
      for (int64_t panel = 0; panel * t.columns < n.size() && k.size() > 0; ++panel) {
        temporaries[kPackedB] = {const_cast<char*>(block.b),
                                 panel * block.b_panel - k.begin / dot.group * dot.b->step};
        temporaries[kFirstSums + i].offset =
            sums.offset + (n.begin + panel * t.columns) * s.sums_n * s.sum_bytes;
        Call(dot.piece, m, {}, k);
      }
      temporaries[kFirstSums + i] = sums;
    }

    void OuterForm(int i, Block block, Range m, Range n, Range k) {
      const table::DotT& dot = *t.dots[i];
      const SizedDot& d = p.dots_[i];
      const bool packs = dot.a->pack >= 0;
      if (packs) {
        char* const strip = task.scratch + s.a_at;
        if (k.size() % dot.group != 0) std::memset(strip, 0, m.size() * dot.a->line);
        temporaries[kPackedA] = {strip, -m.begin * dot.a->line - k.begin / dot.group * dot.a->step};
        Call(dot.a->pack, m, {}, k);
      }
      block.a = packs ? task.scratch + s.a_at : Locate(*dot.a, d.a, m.begin, k.begin);
      block.a_line = packs ? dot.a->line : d.a.line;
      block.a_step = packs ? dot.a->step : d.a.step * dot.group;
      if (dot.a->buffer >= 0) {
        block.ahead = Locate(*dot.a, d.a, m.begin + (packs ? dot.strip : t.rows), k.begin);
        block.ahead_line = d.a.line;
      }
      block.rows = m.size();
      block.sums = Sums(i, m.begin, n.begin);
      p.microkernels_[i](&block);
    }
  };

  Run* run_;
  const table::ContractionT* t_;
  const Sized* s_;
  absl::Span<const SizedDot> dots_;
  const MicrokernelFunction* microkernels_;
  Cut cut_;
  int64_t panels_;
};

// One step of all the products. Each thread takes the next few tasks until none is left.
struct Queue {
  Run& run;
  absl::Span<const Product> products;
  Step step;
  int64_t threads;
  absl::InlinedVector<int64_t, 8> ends;  // Of each product's tasks.
  std::atomic<int64_t> next = 0;

  static void Work(int64_t, int64_t, void* context) {
    Queue& queue = *static_cast<Queue*>(context);
    Task task;
    if (!queue.run.Start(task)) return;
    const int64_t tasks = queue.ends.back();
    const int64_t share = std::max<int64_t>(tasks / (8 * kTasksPerThread * queue.threads), 1);
    for (int64_t first = 0; (first = queue.next.fetch_add(share)) < tasks;) {
      for (int64_t number = first; number < std::min(first + share, tasks); ++number) {
        const auto i = std::ranges::upper_bound(queue.ends, number) - queue.ends.begin();
        queue.products[i].RunTask(queue.step, number - (i ? queue.ends[i - 1] : 0), task);
      }
    }
  }
};

}  // namespace

PreparedContractions PrepareContractions(const LaunchTable& table,
                                         absl::Span<const int64_t> symbols, int threads,
                                         std::vector<int64_t>& record) {
  return Preparer(table, symbols, threads, record).Run();
}

void RunContractions(Run& run, int64_t place) {
  const absl::Span<const Sized> all(run.At<Sized>(place), run.code.table.contractions.size());
  int64_t work = 0;
  for (const Sized& sized : all) work += sized.work;
  const int64_t threads = work < run.code.table.threaded_work ? 1 : run.host.thread_count();
  absl::InlinedVector<Product, 4> products;
  for (int i = 0; i < std::ssize(all); ++i) products.emplace_back(run, i, all[i], threads);
  for (Step step : {kPackShared, kMultiply, kAddParts}) {
    Queue queue{run, products, step, threads};
    int64_t tasks = 0;
    for (const Product& product : products) queue.ends.push_back(tasks += product.CountTasks(step));
    if (std::min(tasks, threads) > 1) {
      run.host.parallel_for(std::min(tasks, threads), Queue::Work, &queue);
    } else if (tasks > 0) {
      Queue::Work(0, 1, &queue);
    }
  }
}

}  // namespace crossfuse::cpu
