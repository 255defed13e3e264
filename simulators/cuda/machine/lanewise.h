// Turns a scalar lambda into a handler whose loop over the lanes the host compiler vectorizes.

#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "machine/warp.h"

namespace crossfuse::cudasim {

// What holds one lane of a register of type T.
template <typename T>
using Cell = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

inline constexpr uint32_t kCanonicalNan = 0x7fffffff;

template <typename T>
T FromCell(Cell<T> cell) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<T>(cell);
  return static_cast<T>(cell);
}

// A GPU's single-precision arithmetic produces one NaN, whatever went in. Instructions that keep
// a NaN's bits work on integers.
template <typename T>
Cell<T> ToCell(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? kCanonicalNan : std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return static_cast<Cell<T>>(value);
  }
}

template <typename T>
T ReadLane(const char* reg, int lane) {
  if constexpr (std::is_same_v<T, bool>) {
    return (*reinterpret_cast<const Mask*>(reg) & (Mask{1} << lane)) != 0;
  } else {
    return FromCell<T>(reinterpret_cast<const Cell<T>*>(reg)[lane]);
  }
}

template <typename C>
[[gnu::noinline]] void WriteLanes(C* __restrict to, const C* __restrict from, Mask lanes) {
  for (int i = 0; i < kLanes; ++i) {
    const C keep = static_cast<C>((lanes >> i) & 1) - 1;
    to[i] = (to[i] & keep) | (from[i] & ~keep);
  }
}

inline void WritePredicate(Mask& to, Mask value, Mask lanes) {
  to = (to & ~lanes) | (value & lanes);
}

template <typename F, typename Indices, typename R, typename... A>
struct LaneLoop;

template <typename F, size_t... I, typename R, typename... A>
struct LaneLoop<F, std::index_sequence<I...>, R, A...> {
  static void Run(Warp& warp, const Instruction& instruction, Mask lanes) {
    const char* const sources[] = {warp.registers + instruction.operands[I + 1]...};
    if constexpr (std::is_same_v<R, bool>) {
      Mask result = 0;
      for (int i = 0; i < kLanes; ++i) result |= Mask{F{}(ReadLane<A>(sources[I], i)...)} << i;
      WritePredicate(warp.predicate(instruction.operands[0]), result, lanes);
    } else {
      // Going through a local array tells the compiler that no source is overwritten.
      Cell<R> result[kLanes];
      for (int i = 0; i < kLanes; ++i) result[i] = ToCell<R>(F{}(ReadLane<A>(sources[I], i)...));
      Cell<R>* const destination = warp.lanes<Cell<R>>(instruction.operands[0]);
      if (lanes == kAllLanes) {
        std::memcpy(destination, result, sizeof(result));
      } else {
        WriteLanes(destination, result, lanes);
      }
    }
  }
};

template <typename F, typename R, typename... A>
Handler LaneLoopOf(R (F::*)(A...) const) {
  return &LaneLoop<F, std::index_sequence_for<A...>, R, A...>::Run;
}

// The lambda's signature gives the operands' types, with bool for a predicate. It also runs on
// inactive lanes, so it must be defined for all inputs.
template <typename F>
Handler Lanewise(F) {
  return LaneLoopOf(&F::operator());
}

// These call make.operator()<T>() with the C++ type for `type`, and return null if there is none.
template <typename Make>
Handler ForInteger(Type type, Make make) {
  if (!type.is_integer()) return nullptr;
  const bool sign = type.kind == Type::kSigned;
  switch (type.bits) {
    case 16:
      return sign ? make.template operator()<int16_t>() : make.template operator()<uint16_t>();
    case 32:
      return sign ? make.template operator()<int32_t>() : make.template operator()<uint32_t>();
    case 64:
      return sign ? make.template operator()<int64_t>() : make.template operator()<uint64_t>();
    default: return nullptr;
  }
}

template <typename Make>
Handler ForIntegerOrByte(Type type, Make make) {
  if (type.bits != 8) return ForInteger(type, make);
  return type.kind == Type::kSigned ? make.template operator()<int8_t>()
                                    : make.template operator()<uint8_t>();
}

// For operations whose low bits depend on neither the sign nor the high bits.
template <typename Make>
Handler ForCell(Type type, Make make) {
  if (type == kPred) return nullptr;
  return type.bits == 64 ? make.template operator()<uint64_t>()
                         : make.template operator()<uint32_t>();
}

template <typename Make>
Handler ForFloat(Type type, Make make) {
  if (type.kind != Type::kFloat) return nullptr;
  return type.bits == 64 ? make.template operator()<double>() : make.template operator()<float>();
}

// The argument of those functions for a lanewise operation: `lambda` may use the type T.
#define LANEWISE(...) []<typename T>() { return Lanewise(__VA_ARGS__); }

}  // namespace crossfuse::cudasim
