#include "simt/matrix/distribution.h"

#include <algorithm>
#include <bit>
#include <map>

#include "simt/emit/vectors.h"

namespace crossfuse::simt {

void AppendBits(std::vector<Offset>& bits, Direction direction, int from, int to) {
  for (int n = from; n < to; n *= 2) bits.push_back(Step(direction, n));
}

Distribution Coalesced(Offset size, Direction direction, int lanes, int threads) {
  Distribution d;
  AppendBits(d.elements, direction, 1, lanes);
  AppendBits(d.threads, direction, lanes, Along(direction, size));
  AppendBits(d.threads, Other(direction), 1, Along(Other(direction), size));
  const size_t bits = std::countr_zero<unsigned>(threads);
  for (size_t i = bits; i < d.threads.size(); ++i) d.elements.push_back(d.threads[i]);
  d.threads.resize(bits);
  return d;
}

Offset OffsetOf(const Distribution& d, int element) {
  Offset offset;
  for (int bit = 0; bit < d.elements.size(); ++bit) {
    if (element >> bit & 1) offset = offset + d.elements[bit];
  }
  return offset;
}

std::optional<int> ElementAt(const Distribution& d, Offset offset) {
  int element = 0;
  for (int bit = 0; bit < d.elements.size(); ++bit) {
    const auto [row, column] = d.elements[bit];
    if ((offset.row & row) || (offset.column & column)) element |= 1 << bit;
  }
  return OffsetOf(d, element) == offset ? std::optional(element) : std::nullopt;
}

int RunLength(const Distribution& d, Direction direction, int limit) {
  int length = 1;
  while (length < limit && ElementAt(d, Step(direction, length))) length *= 2;
  return length;
}

std::vector<Run> Runs(const Distribution& d, Direction direction, int length) {
  std::vector<Run> runs;
  for (int element = 0; element < CountElements(d); ++element) {
    const Offset first = OffsetOf(d, element);
    if (Along(direction, first) % length != 0) continue;
    Run& run = runs.emplace_back(Run{first});
    for (int i = 0; i < length; ++i) {
      run.elements.push_back(ElementAt(d, first + Step(direction, i)).value_or(element));
    }
  }
  return runs;
}

// Bits that move by the same distance share a shift and a mask.
Value MapBits(c::Code& code, const Value& x, absl::Span<const int> values) {
  std::map<int, uint32_t> masks;
  for (int from = 0; from < values.size(); ++from) {
    for (int to = 0; values[from] >> to != 0; ++to) {
      if (values[from] >> to & 1) masks[to - from] |= 1u << to;
    }
  }
  Value result;
  for (const auto& [shift, mask] : masks) {
    const Value part = (shift < 0 ? x >> -shift : x << shift) & c::Constant(c::kU32, mask);
    result = result.has_value() ? result ^ part : part;
  }
  return result.has_value() ? code.Let(result) : c::Constant(c::kU32, 0);
}

Value FirstAlong(c::Code& code, const Distribution& d, Direction direction, const Value& thread) {
  std::vector<int> values;
  for (Offset offset : d.threads) values.push_back(Along(direction, offset));
  return MapBits(code, thread, values);
}

Value IsFirstHolder(c::Code& code, const Distribution& d, const Value& thread) {
  int repeats = 0;
  for (int bit = 0; bit < d.threads.size(); ++bit) repeats |= (d.threads[bit] == Offset{}) << bit;
  return repeats == 0 ? true : code.Let((thread & repeats) == 0);
}

std::optional<Lanes> Rearrange(const Lanes& elements, const Distribution& from,
                               const Distribution& to, Offset at) {
  if (from.threads != to.threads) return std::nullopt;
  Lanes result;
  for (int element = 0; element < CountElements(to); ++element) {
    const std::optional<int> source = ElementAt(from, at + OffsetOf(to, element));
    if (!source) return std::nullopt;
    result.push_back(elements[*source]);
  }
  return result;
}

Lanes ToRegisters(c::Code& code, DType dtype, const Lanes& elements) {
  const int width = ElementsPerRegister(dtype);
  Lanes registers;
  for (int i = 0; i < elements.size(); i += width) {
    registers.push_back(code.Let(Pack(dtype, elements, i, width)));
  }
  return registers;
}

}  // namespace crossfuse::simt
