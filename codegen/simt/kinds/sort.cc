// Sorts. Keys are compared together with their columns, so no two are equal and the order is
// stable.
#include <array>
#include <numeric>

#include "simt/emit/section.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

constexpr int kFanIn = 8;  // The runs that a merge searches at once, so that their loads overlap.

struct Entry {
  Value key, column;
};

Value GoesBefore(const Entry& a, const Entry& b) {
  return (a.key < b.key) | ((a.key == b.key) & (a.column < b.column));
}

Value Least(const Value& a, const Value& b) { return c::Select(a < b, a, b); }

// Two arrays, in shared memory or in the workspace.
struct Entries {
  Value keys, columns;

  Entry Read(Part& code, const Value& at) const {
    return {code.Let(c::Load(keys + at)), code.Let(c::Load(columns + at))};
  }
  void Write(Part& code, const Value& at, const Entry& entry) const {
    code.Assign(c::Load(keys + at), entry.key);
    code.Assign(c::Load(columns + at), entry.column);
  }
};

// Each row is cut into `count` sorted runs of `span` columns. Only a run's first ranks are kept, in
// `length` places.
struct Runs {
  int64_t span;
  Expr count, length;
};

class SortEmitter {
 public:
  SortEmitter(const Sort& schedule, SectionEmitter& out)
      : s_(schedule),
        out_(out),
        section_(out.facts.section()),
        key_(section_.stages[0].operands[0]),
        dtype_(section_.body[key_].dtype),
        ranks_(out.facts.Count(section_.local_axes())) {}

  void Run() {
    out_.AddPart([&](BodyEmitter& body) {
      Expr most = 0;
      for (int level = 0; level < s_.merges; ++level) {
        most = Max(most, section_.rows() * RunsAt(level).count * RunsAt(level).length);
      }
      for (int i = 0; i < std::min(s_.merges, 2); ++i) {
        arrays_[i] = {body.code.resources.Allocate(dtype_, most),
                      body.code.resources.Allocate(DType::kI32, most)};
      }
      SortRuns(body);
    });
    for (int level = 0; level < s_.merges; ++level) {
      out_.NextStep();
      out_.AddPart([&](BodyEmitter& body) { Merge(body, level); });
    }
  }

 private:
  Runs RunsAt(int level) const {
    int64_t span = s_.run;
    for (int i = 0; i < level; ++i) span *= kFanIn;
    const Expr count = s_.merges == 0 ? 1 : CeilDiv(section_.columns(), span);
    return {span, count, Max(Min(FirstRank(section_) + ranks_, span), 1)};
  }

  // A block takes one run, or several short ones. Places past the row's end sort last.
  void SortRuns(BodyEmitter& body) {
    Part& code = body.code;
    const Runs runs = RunsAt(0);
    const int slots = std::max(s_.run, 2 * code.threads), key_bytes = slots * ByteSize(dtype_);
    const Expr all_runs = section_.rows() * runs.count * Min(ranks_, 1);
    code.blocks = CeilDiv(all_runs, slots / s_.run);
    const Entries tile = {code.Scratch(c::TypeOf(dtype_), 0, key_bytes),
                          code.Scratch(c::kI32, key_bytes, int64_t{4} * slots)};
    // The body is given a slot, the number of its run among all rows', and its place in that.
    const auto for_slots = [&](absl::FunctionRef<void(Value, Value, Value)> visit) {
      code.For(code.thread, slots, code.threads, [&](const Value& slot) {
        visit(slot, code.Let(code.AsIndex(code.block) * (slots / s_.run) + slot / s_.run),
              code.LetIndex(slot % s_.run));
      });
    };
    for_slots([&](const Value& slot, const Value& run, const Value& place) {
      const std::pair<Value, Value> row = code.DivMod(run, runs.count);
      const Value column = code.Let(row.second * s_.run + place);
      const int64_t largest = dtype_ == DType::kI64 ? INT64_MAX : INT32_MAX;
      const Value key = code.Variable(c::Constant(c::TypeOf(dtype_), largest));
      code.If((run < code.Uniform(all_runs)) & (column < code.Uniform(section_.columns())), [&] {
        code.Assign(key, body.Get(key_, Locate(body, row.first, section_.inner_axes(), column))[0]);
      });
      tile.Write(code, slot, {key, c::Cast(c::kI32, column)});
    });
    code.Barrier();
    SortTile(code, tile, slots);
    for_slots([&](const Value& slot, const Value& run, const Value& rank) {
      code.If((run < code.Uniform(all_runs)) & (rank < code.Uniform(runs.length)), [&] {
        const Entry entry = tile.Read(code, slot);
        if (s_.merges == 0) return Finish(body, run, rank, entry.column);
        arrays_[0].Write(code, code.Let(run * code.Uniform(runs.length) + rank), entry);
      });
    });
  }

  // A bitonic network in which every pair ascends: a phase's first step pairs mirror images.
  void SortTile(Part& code, const Entries& tile, int slots) const {
    const auto number = [](int n) { return c::Constant(c::kU32, n); };
    code.For(number(0), std::countr_zero<unsigned>(s_.run), 1, [&](const Value& phase) {
      code.For(number(0), phase + 1, 1, [&](const Value& step) {
        const Value half = code.Let(number(1) << (phase - step));
        const Value flipped = code.Let(c::Select(step == 0, 2 * half - 1, half));
        for (int first = 0; first < slots / 2; first += code.threads) {
          const Value pair = code.Let(code.thread + first);
          const Value low = code.Let(2 * pair - (pair & (half - 1))),
                      high = code.Let(low ^ flipped);
          const Entry a = tile.Read(code, low), b = tile.Read(code, high);
          code.If(GoesBefore(b, a), [&] {
            tile.Write(code, low, b);
            tile.Write(code, high, a);
          });
        }
        code.Barrier();
      });
    });
  }

  // A thread takes one entry, whose rank is the number before it in all the runs of its group. The
  // last merge has one group, however many runs that is.
  void Merge(BodyEmitter& body, int level) {
    Part& code = body.code;
    const Runs runs = RunsAt(level);
    const bool is_last = level + 1 == s_.merges;
    const Entries& from = arrays_[level % 2];
    const Expr places = section_.rows() * runs.count * runs.length * Min(ranks_, 1);
    code.blocks = CeilDiv(places, code.threads);
    const Value at = code.Let(code.AsIndex(code.block) * code.threads + code.thread);
    const auto [among_all, place] = code.DivMod(at, runs.length);
    const std::pair<Value, Value> row = code.DivMod(among_all, runs.count);
    code.If((at < code.Uniform(places)) & (place < Kept(code, runs, row.second)), [&] {
      const Entry own = from.Read(code, at);
      const Value group = code.Let(row.second / kFanIn), zero = code.AsIndex(0);
      if (is_last) {
        const Value rank = code.Variable(zero);
        code.For(zero, code.Uniform(runs.count), kFanIn, [&](const Value& first) {
          code.Assign(rank, rank + CountBefore(code, from, runs, row.first, first, own));
        });
        return Finish(body, row.first, code.Let(rank), own.column);
      }
      const Value rank =
          code.Let(CountBefore(code, from, runs, row.first, code.Let(group * kFanIn), own));
      const Runs next = RunsAt(level + 1);
      const Value run = row.first * code.Uniform(next.count) + group;
      code.If(rank < code.Uniform(next.length), [&] {
        arrays_[1 - level % 2].Write(code, code.Let(run * code.Uniform(next.length) + rank), own);
      });
    });
  }

  // The entries that a run of a row has, which are none past the last.
  Value Kept(Part& code, const Runs& runs, const Value& run) const {
    const Value left = code.Uniform(section_.columns()) - run * code.Uniform(runs.span);
    return code.Let(c::Select(run < code.Uniform(runs.count),
                              Least(left, code.Uniform(runs.length)), code.AsIndex(0)));
  }

  // By a binary search of each of kFanIn runs. One that has ended reads the row's first entry.
  Value CountBefore(Part& code, const Entries& entries, const Runs& runs, const Value& row,
                    const Value& first, const Entry& own) const {
    const Value start = code.Let(row * code.Uniform(runs.count * runs.length));
    std::array<Value, kFanIn> counts, kept;
    for (int i = 0; i < kFanIn; ++i) {
      counts[i] = code.Variable(code.AsIndex(0));
      kept[i] = Kept(code, runs, code.Let(first + i));
    }
    const int64_t longest = std::min(runs.length.max(), runs.span);
    const Value step =
        code.Variable(code.Uniform(static_cast<int64_t>(std::bit_floor<uint64_t>(longest))));
    code.While(step != 0, [&] {
      std::array<Value, kFanIn> more;
      std::array<Entry, kFanIn> probes;
      for (int i = 0; i < kFanIn; ++i) {
        more[i] = code.Let(counts[i] + step);
        const Value last = (first + i) * code.Uniform(runs.length) + more[i] - 1;
        probes[i] = entries.Read(
            code, code.Let(start + c::Select(more[i] <= kept[i], last, code.AsIndex(0))));
      }
      for (int i = 0; i < kFanIn; ++i) {
        code.Assign(counts[i], c::Select((more[i] <= kept[i]) & GoesBefore(probes[i], own), more[i],
                                         counts[i]));
      }
      code.Assign(step, step >> 1);
    });
    Value sum = counts[0];
    for (int i = 1; i < kFanIn; ++i) sum = sum + counts[i];
    return sum;
  }

  // Does the stores, if this is one of the ranks that are asked for.
  void Finish(BodyEmitter& body, const Value& row, const Value& rank, const Value& column) const {
    Part& code = body.code;
    const Value local = code.Let(rank - code.Uniform(FirstRank(section_)));  // It may wrap.
    code.If(local < code.Uniform(ranks_), [&] {
      const Position position = Locate(body, row, section_.local_axes(), local);
      body.DefineResult(0, 0, position, {code.Let(c::Cast(c::kI64, column))});
      std::vector<int> stores(section_.stores.size());
      std::iota(stores.begin(), stores.end(), 0);
      body.EmitStores(stores, position);
    });
  }

  Position Locate(BodyEmitter& body, const Value& row, uint64_t axes, const Value& flat) const {
    return {body.Locate(section_.parallel_axes(), row, true, 1), body.Locate(axes, flat, true, 1)};
  }

  const Sort& s_;
  SectionEmitter& out_;
  const Section& section_;
  const int32_t key_;
  const DType dtype_;
  const Expr ranks_;
  std::array<Entries, 2> arrays_;  // Merges go from one to the other.
};

}  // namespace

Sort Sort::Choose(const Chooser& chooser, const Layout& layout) {
  const Section& section = chooser.section;
  const int64_t columns = chooser.Count(section.inner_axes());
  const int64_t longest = chooser.IsKnown(section.inner_axes()) ? columns : section.columns().max();
  Sort sort = {layout};
  sort.run =
      PowerOfTwo(columns, chooser.IsKnown(section.inner_axes()) ? 2 : kBlockThreads, kLongestRun);
  // A symbolic length has only a few variants.
  while (!section.columns().is_constant() && std::countr_zero<unsigned>(sort.run) % 3 != 2)
    sort.run *= 2;
  sort.merges = longest > sort.run ? 1 : 0;
  for (int64_t span = int64_t{sort.run} * kFanIn; span < columns; span *= kFanIn) ++sort.merges;
  // Padding can make a row eight times as long.
  sort.wide_indices |=
      chooser.IsWide(chooser.Count(section.parallel_axes()) * 8 * (columns + 4) + kLongestRun);
  return sort;
}

void Sort::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  visit("run", &run, PowersOfTwo(2, kLongestRun));
  visit("merges", &merges, {0, 7});
}

bool Sort::Fits(const SectionFacts& facts) const {
  return Layout::Fits(facts) && lanes == 1 && axis == facts.section().rank() - 1 && !peeled();
}

void Sort::Emit(SectionEmitter& out) const { SortEmitter(*this, out).Run(); }

}  // namespace crossfuse::simt
