// The inputs of the recordings. They are drawn register by register, so they rest on no belief
// about which lane holds which element.

#pragma once

#include <bit>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace crossfuse::cudasim::tensor_cores {

inline constexpr int kWarps = 64;
inline constexpr int kInputs = 10;  // For each lane: four registers of A, two of B and four of C.
inline constexpr int kOutputs = 4;

struct Trial {
  std::string kernel, pattern;
  std::vector<uint32_t> inputs;
};

// A float with this many bits of exponent and of fraction.
struct Format {
  int exponent, fraction;
  int bias() const { return (1 << (exponent - 1)) - 1; }
  int top() const { return (1 << exponent) - 1; }
  int bits() const { return 1 + exponent + fraction; }
};
inline constexpr Format kF16 = {5, 10}, kBF16 = {8, 7}, kF32 = {8, 23};

// Only the engine's own numbers are used, since those are the same in every C++ library.
class Draws {
 public:
  uint32_t Bits() { return engine_(); }
  int Between(int low, int high) { return low + static_cast<int>(Bits() % (high - low + 1)); }

  // With an exponent field from `low` to `high`.
  uint32_t Float(Format f, int low, int high) {
    const uint32_t exponent = Between(low, high), rest = Bits();
    return Sign(f) | exponent << f.fraction | rest >> (32 - f.fraction);
  }
  uint32_t Sign(Format f) { return (Bits() & 1) << (f.bits() - 1); }

  uint32_t Subnormal(Format f) {
    const uint32_t shift = Between(32 - f.fraction, 31), fraction = Bits() >> shift;
    return Sign(f) | fraction;
  }

  uint32_t SmallInteger(Format f) {
    const uint32_t wide = std::bit_cast<uint32_t>(static_cast<float>(Between(0, 7)));
    if (wide == 0) return 0;
    return Sign(f) | (wide - ((kF32.bias() - f.bias()) << 23)) >> (23 - f.fraction);
  }

 private:
  std::mt19937 engine_;
};

enum class Operand { kA, kB, kC };

inline uint32_t DrawFloat(Draws& draw, const std::string& pattern, Format f, Operand operand) {
  const bool is_c = operand == Operand::kC;
  const auto near = [&](int low, int high) {
    return draw.Float(f, f.bias() + low, f.bias() + high);
  };
  if (pattern == "integers") return draw.SmallInteger(f);
  if (pattern == "rounding") return near(-2, 1);
  if (pattern == "spread") return is_c ? near(-24, 24) : near(-12, 12);
  if (pattern == "sparse") return draw.Between(0, 3) == 0 ? near(-12, 12) : draw.Sign(f);
  if (pattern == "subnormal_inputs") {
    if (is_c) return draw.Sign(f);
    if (operand == Operand::kB) return near(8, 14);
    return draw.Subnormal(f);
  }
  if (pattern == "subnormal_sums") {
    if (is_c) return draw.Subnormal(f);
    if (f.exponent < 8) return draw.Between(0, 3) == 0 ? draw.Float(f, 0, 0) : draw.Sign(f);
    return near(-80, -66);
  }
  if (pattern == "underflow") return is_c || f.exponent < 8 ? draw.Sign(f) : near(-82, -73);
  if (pattern == "overflow") {
    return is_c || f.exponent < 8 ? draw.Float(f, f.top() - 2, f.top() - 1) : near(60, 63);
  }
  if (pattern == "negative_zeros") {
    return operand == Operand::kB ? draw.SmallInteger(f) & ~(1u << (f.bits() - 1))
                                  : 1u << (f.bits() - 1);
  }
  // Infinities, and NaNs with one bit of the fraction set, among small integers.
  const int kind = draw.Between(0, 63);
  if (kind > 2) return draw.SmallInteger(f);
  const uint32_t payload = kind == 0 ? 1u << draw.Between(0, f.fraction - 1) : 0;
  return draw.Sign(f) | static_cast<uint32_t>(f.top()) << f.fraction | payload;
}

inline std::vector<Trial> Trials() {
  std::vector<Trial> trials;
  const auto add = [&](const char* kernel, const char* pattern, auto make) {
    Draws draw;
    Trial trial{kernel, pattern, std::vector<uint32_t>(kWarps * 32 * kInputs)};
    for (size_t i = 0; i < trial.inputs.size(); ++i) {
      const size_t slot = i % kInputs;
      trial.inputs[i] = make(draw, slot < 4 ? Operand::kA : slot < 6 ? Operand::kB : Operand::kC);
    }
    trials.push_back(std::move(trial));
  };

  // A tf32 operand is given all the bits of an f32, to show what becomes of the last 13.
  const std::pair<const char*, Format> floats[] = {
      {"mma_f16", kF16}, {"mma_bf16", kBF16}, {"mma_tf32", kF32}};
  for (const auto& entry : floats) {
    for (const char* pattern :
         {"integers", "rounding", "spread", "sparse", "subnormal_inputs", "subnormal_sums",
          "underflow", "overflow", "negative_zeros", "specials"}) {
      add(entry.first, pattern, [&](Draws& draw, Operand operand) {
        const Format f = operand == Operand::kC ? kF32 : entry.second;
        const uint32_t low = DrawFloat(draw, pattern, f, operand);
        return f.bits() == 32 ? low : low | DrawFloat(draw, pattern, f, operand) << 16;
      });
    }
  }
  for (const char* kernel :
       {"mma_s8_s8", "mma_s8_u8", "mma_u8_s8", "mma_u8_u8", "mma_s8_s8_satfinite"}) {
    add(kernel, "integers", [](Draws& draw, Operand operand) -> uint32_t {
      return operand == Operand::kC ? draw.Between(-99, 99) : draw.Bits();
    });
    add(kernel, "overflow", [](Draws& draw, Operand operand) -> uint32_t {
      return operand == Operand::kC ? 0x80000000u + draw.Between(-40000, 40000) : draw.Bits();
    });
  }
  for (const char* kernel : {"ldmatrix_x1", "ldmatrix_x2", "ldmatrix_x4", "ldmatrix_x1_trans",
                             "ldmatrix_x2_trans", "ldmatrix_x4_trans"}) {
    add(kernel, "rows", [](Draws& draw, Operand) -> uint32_t { return draw.Between(0, 31); });
  }
  add("cvt_tf32", "edges", [](Draws& draw, Operand) -> uint32_t {
    constexpr uint32_t kHigh[] = {0,          0x007fe000, 0x3f800000, 0x3f802000,
                                  0x7f7fe000, 0x7f800000, 0x7fffe000};
    constexpr uint32_t kLow[] = {0, 1, 0xfff, 0x1000, 0x1001, 0x1fff};
    const uint32_t high = kHigh[draw.Between(0, 6)], low = kLow[draw.Between(0, 5)];
    return draw.Sign(kF32) | high | low;
  });
  return trials;
}

// A line of a recording: the trial's name, a hash of every result, and some lanes' registers.
inline std::string Summary(const Trial& trial, const std::vector<uint32_t>& outputs) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const uint32_t word : outputs) hash = (hash ^ word) * 0x100000001b3;
  char text[32];
  std::snprintf(text, sizeof(text), " %016llx", static_cast<unsigned long long>(hash));
  std::string line = trial.kernel + " " + trial.pattern + text;
  // These two patterns show the fragments' layout, so they keep a whole warp.
  const int lanes = trial.pattern == "integers" || trial.pattern == "rows" ? 32 : 2;
  for (int i = 0; i < lanes * kOutputs; ++i) {
    std::snprintf(text, sizeof(text), "%c%x", i % kOutputs == 0 ? ' ' : ',', outputs[i]);
    line += text;
  }
  return line;
}

}  // namespace crossfuse::cudasim::tensor_cores
