R"header(
// Stands in for the vendor's kernel_operator.h, with the published signatures of the calls that the
// plugin uses, which every release from CANN 8.5 has. It includes nothing,
// so that a kernel compiles quickly.
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t; typedef unsigned long uint64_t;
struct half { uint16_t bits; };
struct bfloat16_t { uint16_t bits; };
enum pipe_t { PIPE_V = sim_vector, PIPE_MTE2 = sim_load, PIPE_MTE3 = sim_store, PIPE_MTE1 = sim_feed, PIPE_M = sim_matrix,
              PIPE_FIX = sim_fix, PIPE_ALL = sim_all };
enum QuantMode_t { NoQuant, F322F16, F322BF16 };
#define __aicore__
#define __global__ __attribute__((visibility("default")))
#define __vector__
// The runtime asks which kind of core a kernel is for. The linker marks the ends of a section.
#define __cube__ __attribute__((section("sim_cube")))
extern "C" __attribute__((weak, visibility("hidden"))) char __start_sim_cube[], __stop_sim_cube[];
extern "C" __global__ bool sim_is_for_cube(char* code) { return code >= __start_sim_cube && code < __stop_sim_cube; }
#define __gm__
#define SIM inline __attribute__((always_inline))

template <typename T> constexpr int sim_type_of = sizeof(T::no_tensor_has_this_type);
#define SIM_TYPE(T, code) template <> inline constexpr int sim_type_of<T> = code;
SIM_TYPE(int8_t, sim_i8) SIM_TYPE(uint8_t, sim_u8) SIM_TYPE(int16_t, sim_i16) SIM_TYPE(uint16_t, sim_u16)
SIM_TYPE(int32_t, sim_i32) SIM_TYPE(uint32_t, sim_u32) SIM_TYPE(int64_t, sim_i64) SIM_TYPE(uint64_t, sim_u64)
SIM_TYPE(half, sim_f16) SIM_TYPE(bfloat16_t, sim_bf16) SIM_TYPE(float, sim_f32)
template <typename T> inline sim_operand sim_immediate(T x) {
  sim_operand scalar = {-1, 0, 0};
  __builtin_memcpy(&scalar.address, &x, sizeof(T) < 4 ? sizeof(T) : 4);
  return scalar;
}

namespace AscendC {
enum class TPosition { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_TRUNC };
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE };
enum class MemDsbT { DDR };
// Eight times the first pipe, plus the second.
enum class HardEvent {
  S_V = 001, S_MTE2, S_MTE3, V_S = 010, V_MTE2 = 012, V_MTE3, MTE2_S = 020, MTE2_V, MTE2_MTE3 = 023, MTE2_MTE1,
  MTE3_S = 030, MTE3_V, MTE3_MTE2, MTE1_MTE2 = 042, MTE1_M = 045, M_MTE1 = 054, M_FIX = 056, FIX_M = 065
};

template <typename T> struct LocalTensor : sim_operand {
  SIM LocalTensor(TPosition position, uint32_t address, uint32_t size) {
    type = sim_type_of<T>, this->address = address, this->size = size;
    space = position < TPosition::A1 ? sim_unified : position < TPosition::A2 ? sim_l1 : sim_l0a + ((int)position - (int)TPosition::A2);
  }
  SIM T GetValue(const uint32_t index) const { return *(T*)__sim_local(this, index, false); }
  SIM void SetValue(const uint32_t index, const T value) const { *(T*)__sim_local(this, index, true) = value; }
};
template <typename T> struct GlobalTensor {
  char* address;
  void SetGlobalBuffer(T* buffer) { address = (char*)buffer; }
};
struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t from, uint32_t to, uint32_t)
      : blockCount(count), blockLen(length), srcStride(from), dstStride(to) {}
  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride;
};
template <typename T> struct DataCopyPadExtParams {
  DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
  bool isPad;
  uint8_t leftPadding, rightPadding;
  T paddingValue;
};

inline void InitSocState() {}
inline int64_t GetBlockIdx() { return __sim_block(false); }
inline int64_t GetBlockNum() { return __sim_block(true); }
template <HardEvent event> void SetFlag(int32_t id) { __sim_flag(true, (int)event / 8, (int)event % 8, id); }
template <HardEvent event> void WaitFlag(int32_t id) { __sim_flag(false, (int)event / 8, (int)event % 8, id); }
template <pipe_t pipe> void PipeBarrier() { __sim_barrier(pipe); }
template <MemDsbT> void DataSyncBarrier() {}
template <typename T> T ReadGmByPassDCache(T* from) { return *(T*)__sim_global(from, sim_type_of<T>, false); }
template <typename T> void WriteGmByPassDCache(T* to, T value) { *(T*)__sim_global(to, sim_type_of<T>, true) = value; }

template <typename T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& p, const DataCopyPadExtParams<T>& pad) {
  unsigned long value = 0;
  __builtin_memcpy(&value, &pad.paddingValue, sizeof(T));
  __sim_transfer(false, to, from.address, {p.blockCount, p.blockLen, p.srcStride, p.dstStride, pad.leftPadding, pad.rightPadding, pad.isPad, value});
}
template <typename T> void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& p) {
  __sim_transfer(true, from, to.address, {p.blockCount, p.blockLen, p.dstStride, p.srcStride, 0, 0, false, 0});
}

#define SIM_TENSOR const LocalTensor<T>&
#define SIM_NONE sim_operand{-1, 0, 0}
#define SIM_UNARY(Name, op) template <typename T> void Name(SIM_TENSOR to, SIM_TENSOR a, const int32_t& n) { __sim_vector(op, to, a, SIM_NONE, SIM_NONE, 0, n); }
#define SIM_BINARY(Name, op) template <typename T> void Name(SIM_TENSOR to, SIM_TENSOR a, SIM_TENSOR b, const int32_t& n) { __sim_vector(op, to, a, b, SIM_NONE, 0, n); }
#define SIM_SCALAR(Name, op) template <typename T> void Name(SIM_TENSOR to, SIM_TENSOR a, const T& b, const int32_t& n) { __sim_vector(op, to, a, sim_immediate(b), SIM_NONE, 0, n); }
SIM_UNARY(Not, sim_not) SIM_UNARY(Exp, sim_exp) SIM_UNARY(Ln, sim_ln) SIM_UNARY(Sqrt, sim_sqrt) SIM_UNARY(DataCopy, sim_copy)
SIM_BINARY(Add, sim_add) SIM_BINARY(Sub, sim_sub) SIM_BINARY(Mul, sim_mul) SIM_BINARY(Div, sim_div)
SIM_BINARY(Min, sim_min) SIM_BINARY(Max, sim_max) SIM_BINARY(And, sim_and) SIM_BINARY(Or, sim_or)
SIM_SCALAR(Adds, sim_add) SIM_SCALAR(Muls, sim_mul) SIM_SCALAR(Mins, sim_min) SIM_SCALAR(Maxs, sim_max)
SIM_SCALAR(ShiftLeft, sim_shift_left) SIM_SCALAR(ShiftRight, sim_shift_right)
template <typename T> void Duplicate(SIM_TENSOR to, const T& x, const int32_t& n) {
  __sim_vector(sim_duplicate, to, SIM_NONE, sim_immediate(x), SIM_NONE, 0, n);
}
template <typename T, typename U> void Cast(SIM_TENSOR to, const LocalTensor<U>& a, const RoundMode& mode, const uint32_t n) {
  __sim_vector(sim_cast, to, a, SIM_NONE, SIM_NONE, (int)mode, n);
}
template <typename T> void Compare(const LocalTensor<uint8_t>& to, SIM_TENSOR a, SIM_TENSOR b, CMPMODE mode, uint32_t n) {
  __sim_vector(sim_compare, to, a, b, SIM_NONE, (int)mode, n);
}
template <typename T> void CompareScalar(const LocalTensor<uint8_t>& to, SIM_TENSOR a, const T b, CMPMODE mode, uint32_t n) {
  __sim_vector(sim_compare, to, a, sim_immediate(b), SIM_NONE, (int)mode, n);
}
template <typename T> void Select(SIM_TENSOR to, const LocalTensor<uint8_t>& mask, SIM_TENSOR a, SIM_TENSOR b, SELMODE mode, uint32_t n) {
  __sim_vector(sim_select, to, a, b, mask, (int)mode, n);
}
template <typename T> void Select(SIM_TENSOR to, const LocalTensor<uint8_t>& mask, SIM_TENSOR a, T b, SELMODE mode, uint32_t n) {
  __sim_vector(sim_select, to, a, sim_immediate(b), mask, (int)mode, n);
}
template <typename T> void Gather(SIM_TENSOR to, SIM_TENSOR a, const LocalTensor<uint32_t>& offsets, const uint32_t base, const uint32_t n) {
  __sim_vector(sim_gather, to, a, offsets, SIM_NONE, base, n);
}
#define SIM_REDUCE(Name, ...) template <typename T> void Name(SIM_TENSOR to, SIM_TENSOR a, const int32_t mask, const int32_t repeats, \
    const int32_t to_step, const int32_t block_step, const int32_t repeat_step, ##__VA_ARGS__)
SIM_REDUCE(WholeReduceSum) {
  __sim_reduce(sim_add, to, a, mask, repeats, to_step, block_step, repeat_step, (int)ReduceOrder::ORDER_ONLY_VALUE);
}
SIM_REDUCE(WholeReduceMin, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  __sim_reduce(sim_min, to, a, mask, repeats, to_step, block_step, repeat_step, (int)order);
}
SIM_REDUCE(WholeReduceMax, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  __sim_reduce(sim_max, to, a, mask, repeats, to_step, block_step, repeat_step, (int)order);
}

struct Nd2NzParams {
  Nd2NzParams(uint16_t ndNum, uint16_t nValue, uint16_t dValue, uint16_t, uint16_t srcDValue, uint16_t dstNzC0Stride, uint16_t dstNzNStride, uint16_t)
      : all{ndNum, nValue, dValue, srcDValue, dstNzC0Stride, dstNzNStride} {}
  sim_staging all;
};
struct LoadData2DParams {
  LoadData2DParams(uint16_t startIndex, uint8_t repeatTimes, uint16_t srcStride, uint8_t, uint16_t dstGap, bool ifTranspose, uint8_t addrMode)
      : all{startIndex, repeatTimes, srcStride, dstGap, 0, ifTranspose, false, addrMode != 0} {}
  sim_feeding all;
};
struct LoadData2dTransposeParams {
  LoadData2dTransposeParams(uint16_t startIndex, uint8_t repeatTimes, uint16_t srcStride, uint16_t dstGap, uint16_t dstFracGap)
      : all{startIndex, repeatTimes, srcStride, dstGap, dstFracGap, true, true, false} {}
  sim_feeding all;
};
struct MmadParams {
  MmadParams(uint16_t m, uint16_t n, uint16_t k, uint8_t unitFlag, bool cmatrixSource, bool cmatrixInitVal)
      : m(m), n(n), k(k), unitFlag(unitFlag), cmatrixSource(cmatrixSource), cmatrixInitVal(cmatrixInitVal) {}
  uint16_t m, n, k;
  uint8_t unitFlag;
  bool cmatrixSource, cmatrixInitVal, kDirectionAlign = false;
};
struct FixpipeParamsV220 {
  FixpipeParamsV220(uint16_t nSize, uint16_t mSize, uint16_t srcStride, uint32_t dstStride, bool reluEn)
      : nSize(nSize), mSize(mSize), srcStride(srcStride), dstStride(dstStride), reluEn(reluEn) {}
  uint16_t nSize, mSize, srcStride;
  uint32_t dstStride;
  bool reluEn;
  QuantMode_t quantPre = NoQuant;
};
template <typename T> void DataCopy(SIM_TENSOR to, const GlobalTensor<T>& from, const Nd2NzParams& p) { __sim_stage(to, from.address, p.all); }
template <typename T> void LoadData(SIM_TENSOR to, SIM_TENSOR from, const LoadData2DParams& p) { __sim_feed(to, from, p.all); }
template <typename T> void LoadDataWithTranspose(SIM_TENSOR to, SIM_TENSOR from, const LoadData2dTransposeParams& p) { __sim_feed(to, from, p.all); }
template <typename T, typename U, typename S> void Mmad(SIM_TENSOR to, const LocalTensor<U>& a, const LocalTensor<S>& b, const MmadParams& p) {
  __sim_multiply(to, a, b, {p.m, p.n, p.k, p.cmatrixInitVal, p.kDirectionAlign, p.unitFlag != 0 || p.cmatrixSource});
}
template <typename T, typename U> void Fixpipe(const GlobalTensor<T>& to, const LocalTensor<U>& from, const FixpipeParamsV220& p) {
  __sim_fixpipe(to.address, sim_type_of<T>, from, {p.mSize, p.nSize, p.srcStride, p.dstStride, p.quantPre, p.reluEn});
}
}  // namespace AscendC

// The core has no such type.
#pragma GCC poison double
)header"
