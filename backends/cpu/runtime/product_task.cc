//   for each block of n, each dot, and each block of k:
//     pack the block of b into panels, one for each register tile's columns
//     for each chunk of rows:
//       for each strip of the chunk: pack it; for each panel: sums += strip x panel
//       after the last block of the last dot: run the epilogue on the chunk
//
// The block of b stays in the second-level cache while a goes by. An operand that the microkernel
// can read where it lies is not packed. Each thread packs for itself, which costs less than reading
// what another core has just written.
#include "runtime/product_task.h"

#include <algorithm>
#include <cstring>

namespace crossfuse::cpu {
namespace {

constexpr int64_t kShortestStreamBytes = 4096;

// The offsets of a range of positions along some axes, each of which is an extent and a stride.
void ListOffsets(const int64_t* axes, size_t count, Range range, int64_t* offsets) {
  if (range.size() <= 0) return;
  std::array<int64_t, kMostAxes> at;
  int64_t offset = 0;
  for (int64_t i = static_cast<int64_t>(count) - 1, rest = range.begin; i >= 0; --i) {
    at[i] = rest % axes[2 * i];
    rest /= axes[2 * i];
    offset += at[i] * axes[2 * i + 1];
  }
  for (int64_t number = 0; number < range.size(); ++number) {
    offsets[number] = offset;
    for (size_t i = count; i-- > 0; at[i] = 0) {
      offset += axes[2 * i + 1];
      if (++at[i] < axes[2 * i]) break;
      offset -= axes[2 * i] * axes[2 * i + 1];
    }
  }
}

class ProductTask {
 public:
  ProductTask(Run& run, const SizedProduct& sized, const ProductTile& tile, bool has_b,
              int64_t number, Task& task, const Link* link = nullptr)
      : run_(run),
        t_(*run.code.table.contractions[tile.contraction]),
        s_(sized),
        dots_(run.At<SizedDot>(sized.dots_at), t_.dots.size()),
        tile_(tile),
        has_b_(has_b),
        number_(number),
        task_(task),
        link_(link),
        temporaries_(kFirstSums + dots_.size()) {
    if (link) temporaries_.assign(link->temporaries.begin(), link->temporaries.end());
  }

  // With no columns or no terms, each loop still runs once, for the sake of the epilogue.
  void Multiply() {
    const Range m = tile_.m, n = tile_.n;
    const bool fused = t_.epilogue >= 0;
    const int last = static_cast<int>(dots_.size()) - 1;
    // With one block, each chunk's sums can replace those of the chunk before.
    const bool reuses = fused && last == 0 && dots_[0].k <= dots_[0].block && n.size() <= t_.width;
    PlaceSums(m.begin);
    for (int64_t column = n.begin; column == n.begin || column < n.end; column += t_.width) {
      const Range columns = {column, std::min(column + t_.width, n.end)};
      for (int i = 0; i <= last; ++i) {
        const SizedDot& d = dots_[i];
        const int64_t start = std::min(tile_.part * d.part, d.k);
        const auto [first, end] = link_ ? link_->k : Range{start, std::min(start + d.part, d.k)};
        for (int64_t from = first; from == first || from < end; from += d.block) {
          const Range k = {from, std::min(from + d.block, end)};
          // Their first lines can be on their way from memory while b is packed.
          StreamsOfA(i, k.begin).Fetch();
          Block block = FindB(i, columns, k, (from - first) / d.block);
          if (!t_.dots[i]->a->steps.empty()) block.a_steps = ListSteps(i, k);
          block.accumulate = from > first || (link_ && link_->accumulate);
          for (int64_t row = m.begin; row < m.end; row += t_.chunk) {
            const Range chunk = {row, std::min(row + t_.chunk, m.end)};
            if (reuses) PlaceSums(row);
            PointToNextB(i, block, m.end - row, k.end < end ? column : columns.end,
                         k.end < end ? k.end : first);
            if (columns.size() > 0) MultiplyChunk(i, block, chunk, columns, k);
            if (fused && columns.end == n.end && i == last && k.end == end) {
              Call(t_.epilogue, chunk, n, {});
            }
          }
        }
      }
    }
  }

  // The dot form reads a as one stream for each row of its tile.
  Streams StreamsOfA(int i, int64_t k) const {
    const table::DotT& dot = *t_.dots[i];
    const Source& a = dots_[i].a;
    if (dot.piece < 0 || dot.a->buffer < 0 || tile_.n.size() > t_.columns || a.step > a.line)
      return {};
    const int64_t rows = std::min<int64_t>(tile_.m.size(), t_.chunk);
    if (rows * a.line < t_.rows * kShortestStreamBytes) return {};
    return {Locate(*dot.a, a, tile_.m.begin, k), t_.rows, (rows + t_.rows - 1) / t_.rows * a.line};
  }

 private:
  void Call(int piece, Range m, Range n, Range k) {
    RunPiece(run_, piece, run_.At<SizedPiece>(s_.pieces_at)[piece],
             {Range{tile_.batch, tile_.batch + 1}, m, n, k}, temporaries_.data(), task_, t_.section,
             number_);
  }

  // An element of the operand's main load, or of the output, in this task's matrix.
  char* Locate(const table::OperandT& operand, const Source& source, int64_t line,
               int64_t k) const {
    const xf_pointer buffer = run_.Buffer(operand.buffer, temporaries_.data());
    int64_t offset = buffer.offset + source.offset + line * source.line + k * source.step;
    int64_t rest = tile_.batch;
    for (int64_t i = std::ssize(t_.batch) - 1; i > 0 && rest > 0; --i) {
      const int64_t extent = run_.At(s_.batch_at)[i];
      offset += rest % extent * run_.At(source.batch_at)[i];
      rest /= extent;
    }
    if (rest > 0) offset += rest * run_.At(source.batch_at)[0];
    return static_cast<char*>(buffer.base) + offset;
  }

  void PlaceSums(int64_t first_row) {
    for (size_t i = 0; i < dots_.size(); ++i) {
      xf_pointer& sums = temporaries_[kFirstSums + i];
      if (link_) {
        sums = temporaries_[link_->sums];
      } else if (t_.output) {
        sums = {Locate(*t_.output, s_.output, 0, 0), 0};
      } else if (t_.epilogue >= 0) {
        sums = {task_.scratch + dots_[i].sums_at,
                -(first_row * s_.sums_m + tile_.n.begin * s_.sums_n) * s_.sum_bytes};
      } else {
        sums = {task_.workspace + dots_[i].sums_at,
                (tile_.part * s_.batch + tile_.batch) * s_.sums_size * s_.sum_bytes};
      }
    }
  }

  char* Sums(int i, int64_t row, int64_t column) const {
    const xf_pointer sums = temporaries_[kFirstSums + i];
    return static_cast<char*>(sums.base) +
           (sums.offset + (row * s_.sums_m + column * s_.sums_n) * s_.sum_bytes);
  }

  void PackB(int i, char* panels, Range n, Range k) {
    const table::DotT& dot = *t_.dots[i];
    const int64_t panel_bytes = dots_[i].panel_bytes;
    // Whatever lay beyond the last column could be slow to multiply.
    if (n.size() % t_.columns != 0) {
      std::memset(panels + n.size() / t_.columns * panel_bytes, 0, panel_bytes);
    }
    const int64_t before = k.begin / dot.group * dot.b->step;
    const int64_t lines = dot.packed_lines > 0 ? dot.packed_lines : k.size();
    for (int64_t from = k.begin; from < k.end; from += lines) {
      char* panel = panels;
      for (int64_t column = n.begin; column < n.end; column += t_.columns, panel += panel_bytes) {
        temporaries_[kPackedB] = {panel, -column * dot.b->line - before};
        Call(dot.b->pack, {}, {column, std::min(column + t_.columns, n.end)},
             {from, std::min(from + lines, k.end)});
      }
    }
  }

  Block FindB(int i, Range n, Range k, int64_t number) {
    const table::DotT& dot = *t_.dots[i];
    const SizedDot& d = dots_[i];
    Block block{.columns = n.size(),
                .steps = (k.size() + dot.group - 1) / dot.group,
                .b_step = dot.b->step,
                .b_panel = d.panel_bytes,
                .sums_line = s_.sums_m * s_.sum_bytes};
    if (dot.b->pack < 0) {
      block.b = Locate(*dot.b, d.b, n.begin, k.begin);
      block.b_step = d.b.step;
      block.b_panel = t_.columns * d.b.line;
      return block;
    }
    const int64_t panel =
        s_.keeps_b ? number * s_.panels + (n.begin - tile_.n.begin) / t_.columns : 0;
    char* const panels = task_.scratch + d.b_at + panel * d.panel_bytes;
    if (d.packs_b && !has_b_) PackB(i, panels, n, k);
    block.b = panels;
    return block;
  }

  // The last rows prefetch the block of b that starts at this column and step, which is most likely
  // the next that this thread packs. Earlier rows ask for what is in the cache already.
  void PointToNextB(int i, Block& block, int64_t rows_left, int64_t column, int64_t k) const {
    const table::OperandT& b = *t_.dots[i]->b;
    const bool due = b.buffer >= 0 && (b.pack < 0 || !has_b_) && column < s_.n &&
                     rows_left < 2 * t_.chunk &&
                     (rows_left >= t_.chunk || rows_left == tile_.m.size());
    block.next_b = due ? Locate(b, dots_[i].b, column, k) : block.b;
    block.next_b_line = due ? dots_[i].b.line : 0;
  }

  // The lists of a's offsets take the place of its packed strip.
  const int64_t* ListSteps(int i, Range k) const {
    auto* const steps = reinterpret_cast<int64_t*>(task_.scratch + s_.a_at);
    const int64_t group = t_.dots[i]->group;
    ListOffsets(run_.At(dots_[i].a.steps_at), t_.dots[i]->a->steps.size(),
                {k.begin / group, k.end / group}, steps);
    return steps;
  }

  const int64_t* ListLines(int i, Range m) const {
    auto* const lines = reinterpret_cast<int64_t*>(task_.scratch + s_.a_at) + dots_[i].block;
    ListOffsets(run_.At(dots_[i].a.lines_at), t_.dots[i]->a->lines.size(), m, lines);
    return lines;
  }

  void MultiplyChunk(int i, Block block, Range m, Range n, Range k) {
    const table::DotT& dot = *t_.dots[i];
    if (dot.piece >= 0 && !block.accumulate) {
      for (int64_t column = 0; column < n.size() || column % t_.columns != 0; ++column) {
        std::memset(Sums(i, m.begin, n.begin + column), 0, m.size() * s_.sum_bytes);
      }
    }
    const int64_t strip = dot.piece >= 0 && n.size() <= t_.columns ? t_.chunk : dot.strip;
    for (int64_t row = m.begin; row < m.end; row += strip) {
      const Range rows = {row, std::min(row + strip, m.end)};
      block.first_tile = (row - m.begin) / t_.rows;
      dot.piece >= 0 ? DotForm(i, block, rows, n, k) : OuterForm(i, block, rows, n, k);
    }
  }

  void DotForm(int i, const Block& block, Range m, Range n, Range k) {
    const table::DotT& dot = *t_.dots[i];
    const xf_pointer sums = temporaries_[kFirstSums + i];
    for (int64_t panel = 0; panel * t_.columns < n.size(); ++panel) {
      temporaries_[kPackedB] = {const_cast<char*>(block.b),
                                panel * block.b_panel - k.begin / dot.group * dot.b->step};
      temporaries_[kFirstSums + i].offset =
          sums.offset + (n.begin + panel * t_.columns) * s_.sums_n * s_.sum_bytes;
      Call(dot.piece, m, {}, k);
    }
    temporaries_[kFirstSums + i] = sums;
  }

  void OuterForm(int i, Block block, Range m, Range n, Range k) {
    const table::DotT& dot = *t_.dots[i];
    const SizedDot& d = dots_[i];
    const bool packs = dot.a->pack >= 0;
    char* const strip = task_.scratch + s_.a_at;
    if (packs) {
      if (k.size() % dot.group != 0) std::memset(strip, 0, m.size() * dot.a->line);
      temporaries_[kPackedA] = {strip, -m.begin * dot.a->line - k.begin / dot.group * dot.a->step};
      Call(dot.a->pack, m, {}, k);
    }
    block.a = packs ? strip : Locate(*dot.a, d.a, m.begin, k.begin);
    block.a_line = packs ? dot.a->line : d.a.line;
    block.a_step = packs ? dot.a->step : d.a.step * dot.group;
    if (dot.a->buffer >= 0) {
      block.ahead = Locate(*dot.a, d.a, m.begin + dot.rows_ahead, k.begin);
      block.ahead_line = d.a.line;
    }
    if (block.a_steps) block.a_lines = ListLines(i, m);
    block.rows = m.size();
    block.sums = Sums(i, m.begin, n.begin);
    const MicrokernelFunction microkernel = run_.code.microkernels[tile_.contraction][i];
    if (dot.spread > 0) return Spread(microkernel, block, dot.spread);
    tile_.m.size() <= dot.rows_by_panel ? ByPanels(microkernel, block, d.b.line)
                                        : microkernel(&block);
  }

  // Few rows would wait for a whole block to come from memory, so each panel prefetches the next.
  void ByPanels(MicrokernelFunction microkernel, const Block& whole, int64_t line) const {
    Block panel = whole;
    for (int64_t left = whole.columns; left > 0; left -= t_.columns) {
      const bool last = left <= t_.columns;
      panel.columns = std::min<int64_t>(left, t_.columns);
      panel.next_b = last ? whole.next_b : panel.b + whole.b_panel;
      panel.next_b_line = last ? whole.next_b_line : line;
      microkernel(&panel);
      panel.b += whole.b_panel;
      panel.sums += t_.columns * s_.sum_bytes;
    }
  }

  // Tile number t takes row t of each share. The rows that are left over come last.
  void Spread(MicrokernelFunction microkernel, const Block& whole, int64_t most_steps) const {
    const int64_t share = whole.rows / t_.rows;
    const auto multiply = [&](int64_t first, int64_t rows, int64_t step) {
      Block tile = whole;
      tile.a += first * whole.a_line;
      tile.sums += first * whole.sums_line;
      tile.rows = rows;
      tile.ahead_line = tile.a_line *= step;
      tile.sums_line *= step;
      tile.run_input_bytes = task_.run_input_bytes;
      for (int64_t left = whole.steps;; tile.accumulate = 1) {
        tile.steps = std::min(left, most_steps);
        tile.ahead = tile.a;
        microkernel(&tile);
        if ((left -= tile.steps) == 0) return;
        tile.a += tile.steps * tile.a_step;
        tile.b += tile.steps * tile.b_step;
      }
    };
    for (int64_t t = 0; t < share; ++t) multiply(t, t_.rows, share);
    if (const int64_t rest = whole.rows % t_.rows) multiply(whole.rows - rest, rest, 1);
  }

  Run& run_;
  const table::ContractionT& t_;
  const SizedProduct& s_;
  const absl::Span<const SizedDot> dots_;
  const ProductTile& tile_;
  const bool has_b_;  // It is still packed from the task before.
  const int64_t number_;
  Task& task_;
  const Link* link_;
  absl::InlinedVector<xf_pointer, 16> temporaries_;
};

}  // namespace

void RunProductTask(Run& run, const SizedProduct& sized, const ProductTile& tile,
                    const ProductTile& last, int64_t number, Task& task) {
  const bool has_b = sized.keeps_b && last.contraction == tile.contraction &&
                     last.batch == tile.batch && last.part == tile.part &&
                     last.n.begin == tile.n.begin;
  ProductTask(run, sized, tile, has_b, number, task).Multiply();
}

Streams FirstStreams(Run& run, const SizedProduct& sized, const ProductTile& tile) {
  Task unused;
  const SizedDot& d = *run.At<SizedDot>(sized.dots_at);
  return ProductTask(run, sized, tile, false, 0, unused)
      .StreamsOfA(0, std::min(tile.part * d.part, d.k));
}

void RunLink(Run& run, const SizedProduct& sized, const ProductTile& tile, const Link& link,
             int64_t number, Task& task) {
  ProductTask(run, sized, tile, link.has_b && sized.keeps_b, number, task, &link).Multiply();
}

}  // namespace crossfuse::cpu
