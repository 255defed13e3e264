#include "simt/emit/team.h"

#include <utility>

namespace crossfuse::simt {
namespace {

constexpr int kRunsAtOnce = 4;

int ScratchBytes(DType dtype, int entries) { return (entries * ByteSize(dtype) + 15) / 16 * 16; }

// An element whose 32-bit words come one at a time from `word`, the low one first.
Value FromWords(c::Code& code, DType dtype, absl::FunctionRef<Value(int)> word) {
  Value bits = code.Let(word(0));
  if (ByteSize(dtype) == 8) bits = (c::Cast(c::kU64, code.Let(word(1))) << 32) | bits;
  return code.Let(c::FromBits(dtype, bits));
}

}  // namespace

Value Team::Member() const {
  if (size_ == 1) return c::Constant(c::kU32, 0);
  if (cluster() > 1) return code_.Let(code_.block % cluster() * code_.threads + code_.thread);
  return code_.Let(adjacent_ ? code_.thread % size_ : code_.thread / stride());
}

State Team::Shuffle(const Accumulator& accumulator, State state, Intrinsic shuffle,
                    const Value& argument) const {
  for (int i = 0; i < state.size(); ++i) {
    const Value bits = code_.Let(c::ToBits(accumulator.fields()[i], state[i]));
    state[i] = FromWords(code_, accumulator.fields()[i], [&](int word) {
      return c::Call({shuffle}, {c::Cast(c::kU32, bits >> 32 * word), argument});
    });
  }
  return state;
}

// Waits until no thread still reads what the scratch memory held.
void Team::ClaimScratch() const {
  if (code_.in_loop() || code_.scratch_bytes > 0) code_.Barrier();
}

void Team::Reduce(States& states) const {
  std::vector<Share> shares;
  for (auto& [stage, lanes] : states) {
    for (State& state : lanes) shares.push_back({body_.AccumulatorOf(stage), state});
  }
  if (size_ > 1 && !shares.empty()) Reduce(shares);
}

void Team::Reduce(const std::vector<Share>& shares) const {
  if (cluster() > 1) return ReduceAcrossCluster(shares);
  const int span = stride() * size_;
  for (int distance = stride(); distance < std::min(span, subgroup_width_); distance *= 2) {
    for (const auto& [accumulator, state] : shares) {
      state =
          accumulator.Merge(state, Shuffle(accumulator, state, Intrinsic::kShuffleXor, distance));
    }
  }
  if (span > subgroup_width_) return ReduceAcrossSubgroups(shares);
  for (const auto& [accumulator, state] : shares) {
    if (accumulator.symmetric()) continue;
    const Value leader = code_.Let(code_.thread & ((subgroup_width_ - 1) & ~(span - stride())));
    state = Shuffle(accumulator, state, Intrinsic::kShuffle, leader);
  }
}

void Team::ReduceAcrossCluster(const std::vector<Share>& shares) const {
  Team(body_, code_.threads, /*adjacent=*/true).Reduce(shares);
  ClaimScratch();
  int offset = 0;
  for (const auto& [accumulator, state] : shares) {
    for (int f = 0; f < state.size(); ++f, offset += 8) {
      code_.Assign(c::Load(code_.Scratch(c::kU64, offset, 8)),
                   c::ToBits(accumulator.fields()[f], state[f]), code_.thread == 0);
    }
  }
  code_.Do(c::Call({Intrinsic::kClusterBarrier}));
  offset = 0;
  for (const auto& [accumulator, state] : shares) {
    std::vector<State> states(cluster());
    for (DType dtype : accumulator.fields()) {
      for (int block = 0; block < cluster(); ++block) {
        states[block].push_back(FromWords(code_, dtype, [&](int word) {
          const Value place = code_.Scratch(c::kU32, offset + 4 * word, 4);
          return c::Call({Intrinsic::kClusterRead}, {place, block});
        }));
      }
      offset += 8;
    }
    state = accumulator.MergePairwise(std::move(states));
  }
  // No block may reuse its memory, or end, while another still reads it.
  code_.Do(c::Call({Intrinsic::kClusterBarrier}));
}

void Team::ReduceAcrossSubgroups(const std::vector<Share>& shares) const {
  // Each run of `unit` threads now holds one state for each of `stride` teams.
  const Value& thread = code_.thread;
  const int unit = std::max(subgroup_width_, stride());
  const int span = stride() * size_;
  const int runs = span / unit;
  const int entries = code_.threads / unit * stride();
  const Value writes = unit == stride() ? true : code_.Let(thread % unit < stride());
  const Value own = code_.Let(thread / unit * stride() + thread % stride());
  const Value first = code_.Let(thread / span * (runs * stride()) + thread % stride());

  for (size_t begin = 0; begin < shares.size();) {
    ClaimScratch();
    std::vector<State> arrays;
    for (size_t i = begin, offset = 0; i < shares.size(); ++i) {
      const std::vector<DType>& fields = shares[i].accumulator.fields();
      int bytes = 0;
      for (DType dtype : fields) bytes += ScratchBytes(dtype, entries);
      if (offset > 0 && offset + bytes > kMaxScratchBytes) break;
      State& array = arrays.emplace_back();
      for (int f = 0; f < fields.size(); offset += ScratchBytes(fields[f++], entries)) {
        array.push_back(
            code_.Scratch(c::MemoryTypeOf(fields[f]), offset, ScratchBytes(fields[f], entries)));
        code_.Assign(c::Load(array[f] + own), shares[i].state[f], writes);
      }
    }
    code_.Barrier();
    for (const State& array : arrays) {
      const auto& [accumulator, state] = shares[begin++];
      const auto merge = [&](const Value& from, int count) {
        std::vector<State> states(count, array);
        for (int run = 0; run < count; ++run) {
          for (Value& field : states[run]) field = c::Load(field + (from + run * stride()));
          states[run] = accumulator.Read(states[run]);
        }
        return accumulator.MergePairwise(std::move(states));
      };
      if (subgroup_width_ >= 32 || runs <= kRunsAtOnce) {
        state = merge(first, runs);
        continue;
      }
      // Narrow subgroups leave more runs than a thread has registers to read at once.
      const State total = accumulator.Declare();
      code_.For(first, first + runs * stride(), kRunsAtOnce * stride(),
                [&](const Value& from) { accumulator.Update(total, merge(from, kRunsAtOnce)); });
      state = accumulator.Read(total);
    }
  }
}

Team::Prefix Team::Scan(const Accumulator& accumulator, const State& state) const {
  if (size_ == 1) return {accumulator.Identity(), state};
  const int width = std::min(size_, subgroup_width_);
  const Value lane = code_.Let(code_.thread % subgroup_width_);
  const Value place = code_.Let(code_.thread % width);
  const auto from_earlier = [&](const State& value, int distance) {
    const Value source = code_.Let((lane - distance) % subgroup_width_);
    const Value exists = code_.Let(place >= distance);
    return accumulator.Mask(exists, Shuffle(accumulator, value, Intrinsic::kShuffle, source));
  };
  State running = state;
  for (int distance = 1; distance < width; distance *= 2) {
    running = accumulator.Merge(from_earlier(running, distance), running);
  }
  const State before = from_earlier(running, 1);
  if (size_ == width) {
    return {before,
            Shuffle(accumulator, running, Intrinsic::kShuffle, code_.Let(lane | (width - 1)))};
  }

  ClaimScratch();
  const DType dtype = accumulator.fields()[0];
  const Value totals =
      code_.Scratch(c::MemoryTypeOf(dtype), 0, ScratchBytes(dtype, code_.threads / width));
  code_.Assign(c::Load(totals + code_.thread / width), running[0], place == width - 1);
  code_.Barrier();
  std::vector<State> all, earlier;
  for (int i = 0; i < size_ / width; ++i) {
    all.push_back(accumulator.Read({c::Load(totals + (Number() * (size_ / width) + i))}));
    earlier.push_back(accumulator.Mask(code_.Let(Member() >= (i + 1) * width), all.back()));
  }
  earlier.back() = before;
  return {accumulator.MergePairwise(std::move(earlier)), accumulator.MergePairwise(std::move(all))};
}

}  // namespace crossfuse::simt
