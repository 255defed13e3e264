// mma.sync and ldmatrix, whose matrices are spread over the registers of a whole warp.
//
// Both are made of 8 x 16-byte tiles, each in one register: lane 4r + w holds word w of row r.
//
//   A, 16 x k      B, by columns      C and D, 16 x 8
//   a0  a2         b0  b1             lane 4r + w:  c0 c1 are row r,      columns 2w and 2w + 1
//   a1  a3                                          c2 c3 are row r + 8

#include <algorithm>
#include <cstring>
#include <limits>

#include "machine/access.h"
#include "machine/decoder.h"
#include "machine/lanewise.h"
#include "machine/profiler.h"
#include "machine/tensor_core.h"

namespace crossfuse::cudasim {
namespace {

constexpr int kTileRows = 8, kRowWords = 4, kRowBytes = 16;

void RequireWholeWarp(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (lanes == kAllLanes) return;
  FailAt(warp, instruction, std::countr_zero(lanes), CUDA_ERROR_ILLEGAL_INSTRUCTION,
         StrFormat("only lanes 0x%08x of the warp run an instruction that needs all", lanes));
}

// Waits for the warp. It is no barrier, so it orders no accesses.
void EmitConvergence(Decoder& d) {
  if (!d.Take("sync") || !d.Take("aligned")) d.Refuse();
  const Register members = d.Constant(kAllLanes, kB32);
  Instruction& instruction = d.EmitFlow(Flow::kCollective);
  instruction.handler = RequireWholeWarp;
  instruction.operands[kMemberOperand] = members;
}

const std::vector<Operand>& Fragment(const Decoder& d, size_t index, size_t registers) {
  const Operand& operand = d.operand(index);
  if (operand.kind != Operand::kVector || operand.parts.size() != registers) d.Refuse();
  return operand.parts;
}

// The types of A's and B's elements, each with what a product needs to know of one.
struct F16 {
  using Stored = uint16_t;
  static Unpacked Read(Stored bits) { return {Half::Widen(bits), Half::kMinExponent}; }
};
struct BF16 {
  using Stored = uint16_t;
  static Unpacked Read(Stored bits) { return {Bfloat::Widen(bits), Bfloat::kMinExponent}; }
};
// The last 13 bits are dropped, even if that turns a NaN into an infinity.
struct TF32 {
  using Stored = uint32_t;
  static Unpacked Read(Stored bits) {
    return {std::bit_cast<float>(bits & ~0x1fffu), Bfloat::kMinExponent};
  }
};
template <typename T>
struct Byte {
  using Stored = T;
  static int Read(Stored value) { return value; }
};

// Row `row` of two tiles that lie side by side.
template <typename Element>
auto ReadRow(const Warp& warp, Register left, Register right, int row) {
  typename Element::Stored stored[2 * kRowBytes / sizeof(typename Element::Stored)];
  std::memcpy(stored, warp.lanes<uint32_t>(left) + row * kRowWords, kRowBytes);
  std::memcpy(stored + std::size(stored) / 2, warp.lanes<uint32_t>(right) + row * kRowWords,
              kRowBytes);
  std::array<decltype(Element::Read({})), std::size(stored)> elements;
  std::ranges::transform(stored, elements.begin(), Element::Read);
  return elements;
}

uint32_t FloatDot(std::span<const Unpacked> a, std::span<const Unpacked> b, uint32_t c) {
  return FusedDot(a, b, std::bit_cast<float>(c));
}

template <bool kSaturates>
uint32_t IntegerDot(std::span<const int> a, std::span<const int> b, uint32_t c) {
  using Limits = std::numeric_limits<int32_t>;
  int64_t sum = static_cast<int32_t>(c);
  for (size_t k = 0; k < a.size(); ++k) sum += int64_t{a[k]} * b[k];
  return kSaturates ? std::clamp<int64_t>(sum, Limits::min(), Limits::max()) : sum;
}

// One of D's four registers. Operands: it, the two of A and the two of B that it needs, and its
// counterpart in C. `immediate` says whether it holds the even or the odd columns.
template <typename A, typename B, auto kDot>
void Multiply(Warp& warp, const Instruction& instruction, Mask) {
  const auto& operands = instruction.operands;
  decltype(ReadRow<B>(warp, 0, 0, 0)) columns[kRowWords];
  for (int w = 0; w < kRowWords; ++w) {
    columns[w] = ReadRow<B>(warp, operands[3], operands[4], 2 * w + instruction.immediate);
  }
  for (int r = 0, lane = 0; r < kTileRows; ++r) {
    const auto row = ReadRow<A>(warp, operands[1], operands[2], r);
    for (int w = 0; w < kRowWords; ++w, ++lane) {
      warp.lanes<uint32_t>(operands[0])[lane] =
          kDot(row, columns[w], warp.lanes<uint32_t>(operands[5])[lane]);
    }
  }
  if (warp.profiler != nullptr) warp.profiler->CountProducts(kLanes * columns[0].size());
}

template <typename A, typename B>
Handler TakeIntegerProduct(Decoder& d) {
  return d.Take("satfinite") ? Multiply<Byte<A>, Byte<B>, IntegerDot<true>>
                             : Multiply<Byte<A>, Byte<B>, IntegerDot<false>>;
}

// The types come in the order D, A, B, C.
Handler TakeProduct(Decoder& d) {
  const auto twice = [&](std::string_view type) { return d.Take(type) && d.Take(type); };
  if (d.Take("m16n8k16") && twice("f32")) {
    if (twice("f16")) return Multiply<F16, F16, FloatDot>;
    if (twice("bf16")) return Multiply<BF16, BF16, FloatDot>;
  } else if (d.Take("m16n8k8") && twice("f32")) {
    if (twice("tf32")) return Multiply<TF32, TF32, FloatDot>;
  } else if (d.Take("m16n8k32") && twice("s32")) {
    const Type a = d.TakeType(), b = d.TakeType();
    const bool signed_b = b.kind == Type::kSigned;
    if (a.kind == Type::kSigned) {
      return signed_b ? TakeIntegerProduct<int8_t, int8_t>(d)
                      : TakeIntegerProduct<int8_t, uint8_t>(d);
    }
    return signed_b ? TakeIntegerProduct<uint8_t, int8_t>(d)
                    : TakeIntegerProduct<uint8_t, uint8_t>(d);
  }
  d.Refuse();
}

void DecodeProduct(Decoder& d) {
  if (!d.Take("row") || !d.Take("col")) d.Refuse();
  const Handler multiply = TakeProduct(d);
  const auto &to = Fragment(d, 0, 4), &a = Fragment(d, 1, 4), &b = Fragment(d, 2, 2),
             &c = Fragment(d, 3, 4);
  EmitConvergence(d);
  // D may share registers with the others, so it is written last.
  Register results[4];
  for (int i = 0; i < 4; ++i) {
    results[i] = d.Temporary();
    d.Emit(multiply, {results[i], d.In(a[i / 2], kB32), d.In(a[i / 2 + 2], kB32), d.In(b[0], kB32),
                      d.In(b[1], kB32), d.In(c[i], kF32)})
        .immediate = i % 2;
  }
  for (int i = 0; i < 4; ++i) d.EmitMove(d.Out(to[i], kB32), results[i], kB32);
}

// Operands: address, and a register for each tile. Lane 8t + r gives the address of row r of tile
// t, and the other lanes' addresses are ignored.
template <int kTiles, bool kTransposed>
void LoadTiles(Warp& warp, const Instruction& instruction, Mask) {
  constexpr int kRows = kTiles * kTileRows;
  const Access access(warp, instruction, kAllLanes >> (kLanes - kRows), AccessKind::kRead,
                      kRowBytes);
  const std::span<const char> shared = warp.block->shared;
  uint16_t rows[kRows][kTileRows];
  for (int i = 0; i < kRows; ++i) {
    if (access.host[i] < shared.data() || access.host[i] >= shared.data() + shared.size()) {
      access.Reject(i, CUDA_ERROR_INVALID_ADDRESS_SPACE, "illegal",
                    "ldmatrix needs its own block's shared memory");
    }
    std::memcpy(rows[i], access.host[i], kRowBytes);
  }
  for (int tile = 0; tile < kTiles; ++tile) {
    const auto element = [&](int row, int column) -> uint32_t {
      if (kTransposed) std::swap(row, column);
      return rows[tile * kTileRows + row][column];
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = lane / kRowWords, column = lane % kRowWords * 2;
      warp.lanes<uint32_t>(instruction.operands[1 + tile])[lane] =
          element(row, column) | element(row, column + 1) << 16;
    }
  }
}

template <bool kTransposed>
Handler LoadHandler(int tiles) {
  if (tiles == 1) return LoadTiles<1, kTransposed>;
  return tiles == 2 ? LoadTiles<2, kTransposed> : LoadTiles<4, kTransposed>;
}

void DecodeLoad(Decoder& d) {
  const int tiles = d.TakeMatch<int>({{"x1", 1}, {"x2", 2}, {"x4", 4}});
  if (tiles == 0 || !d.Take("m8n8") || !d.Take("b16")) d.Refuse();
  EmitConvergence(d);
  Instruction load = d.Access(d.operand(1), d.TakeSpace());
  load.role = Role::kLoad;
  load.handler = d.Take("trans") ? LoadHandler<true>(tiles) : LoadHandler<false>(tiles);
  for (int i = 0; i < tiles; ++i) load.operands[1 + i] = d.Out(Fragment(d, 0, tiles)[i], kB32);
  d.Emit(load);
}

}  // namespace

bool DecodeMatrix(Decoder& d) {
  if (d.opcode() == "mma") {
    DecodeProduct(d);
  } else if (d.opcode() == "ldmatrix") {
    DecodeLoad(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace crossfuse::cudasim
