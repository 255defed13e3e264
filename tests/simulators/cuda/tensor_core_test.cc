// mma.sync and ldmatrix, with their arithmetic and their rules.

#include <array>
#include <cmath>
#include <fstream>
#include <sstream>

#include "simulators/cuda/harness.h"
#include "simulators/cuda/tensor_cores/trials.h"

namespace crossfuse::cudasim {
namespace {

using TensorCores = SimulatorTest;

std::string RecordedKernels() {
  std::ostringstream source;
  source << std::ifstream(TENSOR_CORES_DIR "/kernels.cu").rdbuf();
  return source.str();
}

TEST_F(TensorCores, AddWithTwoExtraBitsAndCutOffTheRest) {
  const struct {
    float c;
    std::array<float, 4> terms;
    float sum;
  } cases[] = {{1, {0x1p-24, 0x1p-24}, 1 + 0x1p-23},
               {1, {0x1.cp-24}, 1},
               {-1, {-0x1.cp-24}, -1},
               {1, {0x1p-25, 0x1p-25, 0x1p-25, 0x1p-25}, 1 + 0x1p-23},
               {1, {-1, 0x1p-25, 0x1p-26}, 0x1p-25},
               {0, {1 + 0x1p-10 + 0x1p-11}, 1 + 0x1p-10},  // An operand has ten bits.
               {0x1p-149, {0x1p-130}, 0x1p-130 + 0x1p-149},
               {0x1p127, {0x1p127, -0x1p127}, 0x1p127},
               {0x1p127, {0x1p127}, INFINITY}};
  for (const auto& [c, terms, sum] : cases) {
    // B is all ones, and A's first row is the terms and then zeros.
    std::vector<float> in(size_t{32} * tensor_cores::kInputs);
    for (size_t lane = 0; lane < 32; ++lane) {
      float* const registers = &in[lane * tensor_cores::kInputs];
      registers[0] = lane < terms.size() ? terms[lane] : 0;
      registers[4] = registers[5] = 1;
      registers[6] = c;
    }
    const CUdeviceptr out = Allocate<float>(size_t{32} * tensor_cores::kOutputs);
    ASSERT_CU(Launch(Load(RecordedKernels(), "mma_tf32"), {1, 32}, Upload(in), out));
    EXPECT_EQ(Download<float>(out, 1)[0], sum) << std::hexfloat << c << " + " << terms[0];
  }
}

// One warp finds (a b) b for a 16 x 16 a and b, as attention does: the first product's results are
// the second one's A with no exchange between lanes. `fault` plants one fault.
const char* const kChain = R"(
  #define T threadIdx.x
  #define LDMATRIX(form, r, kind, address)                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : kind(address) : "memory")
  #define MMA(c, a, b)                                                                   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "  \
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"((b)[0]), "r"((b)[1]))
  __device__ unsigned Pack(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  KERNEL chain(const float* in, float* out, int fault) {
    __shared__ __align__(16) unsigned tiles[256];
    for (int i = T; i < 256 - (fault == 1); i += 32) tiles[i] = Pack(in[2 * i], in[2 * i + 1]);
    if (fault != 2) __syncwarp();
    const unsigned* row = tiles + T % 16 * 8 + T / 16 * 4;
    if (T == 9) row += fault == 3 ? 2 : fault == 4 ? 256 : 0;
    unsigned a[4], b[4];
    LDMATRIX(".shared", a, "r", (unsigned)__cvta_generic_to_shared(row));
    if (fault == 5 && T == 3) return;
    LDMATRIX(".trans", b, "l", fault == 6 ? (const unsigned*)in : row + 128);
    if (fault == 7) tiles[T] = 0;
    float c[2][4] = {}, d[2][4] = {};
    if (fault != 8 || T < 16) MMA(c[0], a, b);
    MMA(c[1], a, b + 2);
    for (int i = 0; i < 4; ++i) a[i] = Pack(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
    MMA(d[0], a, b);
    MMA(d[1], a, b + 2);
    for (int i = 0; i < 8; ++i) {
      out[(T / 4 + i % 4 / 2 * 8) * 16 + i / 4 * 8 + T % 4 * 2 + i % 2] = d[i / 4][i % 4];
    }
  })";

std::vector<float> SmallIntegers() {
  tensor_cores::Draws draw;
  std::vector<float> values(512);
  for (float& value : values) value = static_cast<float>(draw.Between(-5, 7));
  return values;
}

std::vector<float> Product(const float* a, const float* b) {
  std::vector<float> c(256);
  for (int i = 0; i < 256; ++i) {
    for (int k = 0; k < 16; ++k) c[i] += a[i / 16 * 16 + k] * b[k * 16 + i % 16];
  }
  return c;
}

TEST_F(TensorCores, ChainTwoProducts) {
  const std::vector<float> in = SmallIntegers();
  const CUdeviceptr out = Allocate<float>(256);
  ASSERT_CU(Launch(Load(kChain, "chain"), {1, 32}, Upload(in), out, 0));
  EXPECT_EQ(Download<float>(out, 256), Product(Product(in.data(), &in[256]).data(), &in[256]));
}

TEST_F(TensorCores, RefuseWhatAGpuLeavesUndefined) {
  const struct {
    int fault;
    unsigned threads;
    CUresult code;
    const char* message;
  } cases[] = {
      {1, 32, CUDA_ERROR_LAUNCH_FAILED, "uninitialized shared read of 16 bytes.*ldmatrix"},
      {2, 32, CUDA_ERROR_LAUNCH_FAILED, "racing shared read of 16 bytes.*ldmatrix"},
      {3, 32, CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned shared read.*thread \\(9,0,0\\)"},
      {4, 32, CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds shared read.*thread \\(9,0,0\\)"},
      {5, 32, CUDA_ERROR_ILLEGAL_INSTRUCTION, "only lanes 0xfffffff7 of the warp.*ldmatrix"},
      {6, 32, CUDA_ERROR_INVALID_ADDRESS_SPACE, "global read.*needs its own block's shared"},
      {7, 32, CUDA_ERROR_LAUNCH_FAILED, "racing shared write.*after the read.*ldmatrix"},
      {8, 32, CUDA_ERROR_LAUNCH_FAILED, "deadlock.*mma.sync"},
      {0, 24, CUDA_ERROR_ILLEGAL_INSTRUCTION, "only lanes 0x00ffffff of the warp"}};
  for (const auto& c : cases) {
    SCOPED_TRACE(c.fault);
    ASSERT_CU(Launch(Load(kChain, "chain"), {1, c.threads}, Upload(SmallIntegers()),
                     Allocate<float>(256), c.fault));
    EXPECT_FAULT(cuCtxSynchronize(), c.code, c.message);
    TearDown();
    SetUp();
  }
}

TEST_F(TensorCores, RefuseAFormThatWasNotRecorded) {
  const char* const source = R"(
    KERNEL halves(unsigned* p) {
      asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %2, %2, %2}, {%2, %2},"
          " {%0, %1};" : "+r"(p[0]), "+r"(p[1]) : "r"(p[2]));
    })";
  CUmodule module = nullptr;
  EXPECT_FAULT(cuModuleLoadData(&module, Compile(source).data()), CUDA_ERROR_INVALID_PTX,
               "unknown instruction in kernel halves.*mma.sync");
}

}  // namespace
}  // namespace crossfuse::cudasim
