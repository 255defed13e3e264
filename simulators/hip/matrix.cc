#include "matrix.h"

#include <hip/hip_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "crossfuse/simulator/fault.h"
#include "crossfuse/simulator/half.h"

namespace crossfuse::hipsim {
namespace {

using simulator::Fail;
using enum Element;
using enum Family;

constexpr int kSide = 16, kMaxTerms = 32;

struct Slot {
  int lane, element;
};

// Of A[line][term], and of B[term][line].
Slot OperandSlot(const MatrixCall& call, int line, int term) {
  if (call.family == kRdna3) return {line, term};
  if (call.family == kRdna4) {
    if (call.a_type == kI8 || call.a_type == kU8) return {16 * (term / 8) + line, term % 8};
    return {16 * (term / 4 % 2) + line, 4 * (term / 8) + term % 4};
  }
  const int own = call.k / 4;
  return {16 * (term / own) + line, term % own};
}

// Of D[i][j].
Slot ResultSlot(const MatrixCall& call, int i, int j) {
  if (call.family == kRdna3) return {16 * (i % 2) + j, i / 2};
  if (call.family == kRdna4) return {16 * (i / 8) + j, i % 8};
  return call.a_type == kF64 ? Slot{16 * (i % 4) + j, i / 4} : Slot{16 * (i / 4) + j, i % 4};
}

template <typename T>
T At(const void* registers, int element) {
  T x;
  std::memcpy(&x, static_cast<const char*>(registers) + element * sizeof(T), sizeof(T));
  return x;
}

double Flushed(double x, double least) { return std::abs(x) < least ? std::copysign(0.0, x) : x; }

// CDNA 2 takes subnormal 16-bit floats for zeros.
double Read(Family family, Element type, const void* registers, int element) {
  const bool flushes = family == kCdna2;
  switch (type) {
    case kF16:
      return Flushed(simulator::Half::Widen(At<uint16_t>(registers, element)),
                     flushes ? 0x1p-14 : 0);
    case kBF16:
      return Flushed(std::bit_cast<float>(uint32_t{At<uint16_t>(registers, element)} << 16),
                     flushes ? 0x1p-126 : 0);
    case kF32: return At<float>(registers, element);
    case kXF32: return std::bit_cast<float>(At<uint32_t>(registers, element) & ~0x1fffu);
    case kF64: return At<double>(registers, element);
    case kI8: return At<int8_t>(registers, element);
    case kU8: return At<uint8_t>(registers, element);
  }
  return NAN;
}

}  // namespace

void Multiply(std::span<const MatrixCall* const> lanes) {
  const MatrixCall& call = *lanes[0];
  if (lanes.size() != (call.family == kCdna2 || call.family == kCdna3 ? 64 : 32)) {
    Fail(hipErrorLaunchFailure, "a matrix instruction needs a whole wave");
  }
  if (call.modifiers != 0) Fail(hipErrorNotSupported, "matrix modifiers are not simulated");
  const bool integers = call.a_type == kI8 || call.a_type == kU8;
  for (int lane = 0; call.family == kRdna3 && lane < kSide; ++lane) {
    const MatrixCall &low = *lanes[lane], &high = *lanes[lane + kSide];
    const size_t bytes = integers ? 16 : 32;
    if (std::memcmp(low.a, high.a, bytes) != 0 || std::memcmp(low.b, high.b, bytes) != 0) {
      Fail(hipErrorLaunchFailure, "lanes %d and %d differ in WMMA's operands", lane, lane + kSide);
    }
  }

  double a[kSide][kMaxTerms], b[kSide][kMaxTerms];
  for (int line = 0; line < kSide; ++line) {
    for (int term = 0; term < call.k; ++term) {
      const auto [lane, element] = OperandSlot(call, line, term);
      a[line][term] = Read(call.family, call.a_type, lanes[lane]->a, element);
      b[line][term] = Read(call.family, call.b_type, lanes[lane]->b, element);
    }
  }
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      const auto [lane, element] = ResultSlot(call, i, j);
      void* const d = lanes[lane]->d;
      const auto add = [&]<typename T>(T& sum) {
        for (int term = 0; term < call.k; ++term) {
          sum = static_cast<T>(a[i][term] * b[j][term] + sum);
        }
      };
      if (integers) {
        double sum = 0;
        add(sum);
        static_cast<uint32_t*>(d)[element] += static_cast<uint32_t>(static_cast<int32_t>(sum));
      } else if (call.a_type == kF64) {
        double& sum = static_cast<double*>(d)[element];
        for (int term = 0; term < call.k; ++term) sum = std::fma(a[i][term], b[j][term], sum);
      } else {
        add(static_cast<float*>(d)[element]);
      }
    }
  }
}

}  // namespace crossfuse::hipsim
