#include "simt/team.h"

#include <algorithm>
#include <utility>

#include "simt/limits.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

constexpr int kRunsAtOnce = 4;

State Shuffle(Code& code, const Accumulator& accumulator, State state, absl::string_view function,
              const std::string& argument) {
  for (int i = 0; i < state.size(); ++i) {
    const DType dtype = accumulator.fields()[i];
    const std::string bits = code.Let(BitsTypeName(dtype), ToBits(dtype, state[i]));
    std::string moved = code.Read("u32", Call(function, "(u32)" + bits, argument));
    if (ByteSize(dtype) == 8) {
      const std::string high =
          code.Read("u32", Call(function, StrCat("(u32)(", bits, " >> 32)"), argument));
      moved = StrCat("(u64)", high, " << 32 | ", moved);
    }
    state[i] = code.Let(TypeName(dtype), FromBits(dtype, moved));
  }
  return state;
}

// Waits until no thread still reads what the scratch memory held.
void ClaimScratch(Code& code) {
  if (code.in_loop() || code.shared_bytes() > 0) code.Line("xf_barrier();");
}

int ScratchBytes(DType dtype, int entries) { return (entries * ByteSize(dtype) + 15) / 16 * 16; }

}  // namespace

Team::Team(int block_threads, int subgroup_width, int size, bool adjacent)
    : block_threads_(block_threads),
      subgroup_width_(subgroup_width),
      size_(size),
      adjacent_(adjacent) {}

Team Team::Crosswise() const {
  return Team(block_threads_, subgroup_width_, teams_in_block(), !adjacent_);
}

std::string Team::Member(Code& code) const {
  if (size_ == 1) return "0u";
  if (cluster() > 1)
    return code.Let("u32", "block % ", cluster(), " * ", block_threads_, " + thread");
  return adjacent_ ? code.Let("u32", "thread % ", size_) : code.Let("u32", "thread / ", stride());
}

std::string Team::Number(Code& code) const { return Crosswise().Member(code); }

std::string Team::IsLeader(Code& code) const {
  return size_ == 1 ? "" : code.Let("bool", Member(code), " == 0");
}

void Team::Reduce(Code& code, std::vector<Partial>& partials) const {
  if (size_ == 1 || partials.empty()) return;
  if (cluster() > 1) return ReduceAcrossCluster(code, partials);
  const int span = stride() * size_;
  for (int distance = stride(); distance < std::min(span, subgroup_width_); distance *= 2) {
    for (auto& [accumulator, state] : partials) {
      state = accumulator.Merge(
          code, state, Shuffle(code, accumulator, state, "xf_shuffle_xor", StrCat(distance)));
    }
  }
  if (span > subgroup_width_) return ReduceAcrossSubgroups(code, partials);
  for (auto& [accumulator, state] : partials) {
    if (accumulator.symmetric()) continue;
    const std::string leader =
        code.Let("u32", "thread & ", (subgroup_width_ - 1) & ~(span - stride()));
    state = Shuffle(code, accumulator, state, "xf_shuffle", leader);
  }
}

void Team::ReduceAcrossCluster(Code& code, std::vector<Partial>& partials) const {
  Team(block_threads_, subgroup_width_, block_threads_, true).Reduce(code, partials);
  ClaimScratch(code);
  int offset = 0;
  for (const auto& [accumulator, state] : partials) {
    for (int f = 0; f < state.size(); ++f, offset += 8) {
      code.When("thread == 0", StrCat("*", code.Shared("u64", offset, 8), " = ",
                                      ToBits(accumulator.fields()[f], state[f]), ";"));
    }
  }
  code.Line("xf_cluster_barrier();");
  offset = 0;
  for (auto& [accumulator, state] : partials) {
    std::vector<State> states(cluster());
    for (DType dtype : accumulator.fields()) {
      for (int block = 0; block < cluster(); ++block) {
        const auto word = [&](int byte) {
          return code.Read("u32", Call("xf_cluster_read", code.Shared("u32", byte, 4), block));
        };
        std::string bits = word(offset);
        if (ByteSize(dtype) == 8) bits = StrCat("(u64)", word(offset + 4), " << 32 | ", bits);
        states[block].push_back(code.Let(TypeName(dtype), FromBits(dtype, bits)));
      }
      offset += 8;
    }
    state = accumulator.MergePairwise(code, std::move(states));
  }
  // No block may reuse its memory, or end, while another still reads it.
  code.Line("xf_cluster_barrier();");
}

void Team::ReduceAcrossSubgroups(Code& code, std::vector<Partial>& partials) const {
  // Each run of `unit` threads now holds one state for each of `stride` teams.
  const int unit = std::max(subgroup_width_, stride());
  const int span = stride() * size_;
  const int runs = span / unit;
  const int entries = block_threads_ / unit * stride();
  const std::string writes =
      unit == stride() ? "" : code.Let("bool", "thread % ", unit, " < ", stride());
  const std::string own =
      code.Let("u32", "thread / ", unit, " * ", stride(), " + thread % ", stride());
  const std::string first =
      code.Let("u32", "thread / ", span, " * ", runs * stride(), " + thread % ", stride());

  for (size_t begin = 0; begin < partials.size();) {
    ClaimScratch(code);
    std::vector<State> arrays;
    int offset = 0;
    for (size_t p = begin; p < partials.size(); ++p) {
      const std::vector<DType>& fields = partials[p].accumulator.fields();
      int bytes = 0;
      for (DType dtype : fields) bytes += ScratchBytes(dtype, entries);
      if (offset > 0 && offset + bytes > kMaxScratchBytes) break;
      State& array = arrays.emplace_back();
      for (int f = 0; f < fields.size(); ++f) {
        const int size = ScratchBytes(fields[f], entries);
        array.push_back(code.Shared(MemoryTypeName(fields[f]), offset, size));
        offset += size;
        code.When(writes, StrCat(array[f], "[", own, "] = ", partials[p].state[f], ";"));
      }
    }
    code.Line("xf_barrier();");
    for (const State& array : arrays) {
      auto& [accumulator, state] = partials[begin++];
      const auto merge = [&](const std::string& from, int count) {
        std::vector<State> states;
        for (int run = 0; run < count; ++run) {
          State elements = array;
          for (std::string& e : elements)
            absl::StrAppend(&e, "[", from, " + ", run * stride(), "]");
          states.push_back(accumulator.Read(code, elements));
        }
        return accumulator.MergePairwise(code, std::move(states));
      };
      if (subgroup_width_ >= 32 || runs <= kRunsAtOnce) {
        state = merge(first, runs);
        continue;
      }
      // Narrow subgroups leave more runs than a thread has registers to read at once.
      const State total = accumulator.Declare(code);
      const std::string from = code.NewName();
      code.OpenLoop(StrCat("for (u32 ", from, " = ", first, "; ", from, " < ", first, " + ",
                           runs * stride(), "; ", from, " += ", kRunsAtOnce * stride(), ")"));
      accumulator.Update(code, total, merge(from, kRunsAtOnce));
      code.Close();
      state = accumulator.Read(code, total);
    }
  }
}

Team::Prefix Team::Scan(Code& code, const Accumulator& accumulator, const State& state) const {
  if (size_ == 1) return {accumulator.Identity(), state};
  const int width = std::min(size_, subgroup_width_);
  const std::string lane = code.Let("u32", "thread % ", subgroup_width_);
  const std::string place = code.Let("u32", "thread % ", width);
  const auto from_earlier = [&](const State& value, int distance) {
    const std::string source = code.Let("u32", "(", lane, " - ", distance, ") % ", subgroup_width_);
    return accumulator.Mask(code, code.Let("bool", place, " >= ", distance),
                            Shuffle(code, accumulator, value, "xf_shuffle", source));
  };
  State running = state;
  for (int distance = 1; distance < width; distance *= 2) {
    running = accumulator.Merge(code, from_earlier(running, distance), running);
  }
  const State before = from_earlier(running, 1);
  if (size_ == width) {
    return {before, Shuffle(code, accumulator, running, "xf_shuffle",
                            code.Let("u32", lane, " | ", width - 1))};
  }

  ClaimScratch(code);
  const DType dtype = accumulator.fields()[0];
  const std::string totals =
      code.Shared(MemoryTypeName(dtype), 0, ScratchBytes(dtype, block_threads_ / width));
  code.When(StrCat(place, " == ", width - 1),
            StrCat(totals, "[thread / ", width, "] = ", running[0], ";"));
  code.Line("xf_barrier();");
  std::vector<State> all, earlier;
  for (int i = 0; i < size_ / width; ++i) {
    all.push_back(accumulator.Read(
        code, {StrCat(totals, "[", Number(code), " * ", size_ / width, " + ", i, "]")}));
    earlier.push_back(accumulator.Mask(
        code, code.Let("bool", Member(code), " >= ", (i + 1) * width), all.back()));
  }
  earlier.back() = before;
  return {accumulator.MergePairwise(code, std::move(earlier)),
          accumulator.MergePairwise(code, std::move(all))};
}

}  // namespace crossfuse::simt
