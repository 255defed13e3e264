// The counters, on kernels whose counts can be worked out on paper.

#include <unistd.h>

#include <fstream>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

const char* const kSource = R"(
  #define I (blockIdx.x * blockDim.x + threadIdx.x)
  KERNEL strided(const int* in, int* out, int step) { out[I] = in[I * step]; }
  KERNEL pairs(const int* in, int* out, int) { out[I] = in[2 * I] + in[2 * I + 1]; }
  KERNEL wide(const int4* in, int4* out, int) { out[I] = in[I]; }
  KERNEL banks(const int*, int* out, int pitch) {
    __shared__ volatile int tile[32 * 33];
    tile[threadIdx.x * pitch] = 1;
  }
  KERNEL wide_banks(const int*, int* out, int pitch) {
    __shared__ int4 tile[32 * 2];
    asm volatile("st.shared.v4.u32 [%0], {%0, %0, %0, %0};"
                 :: "r"((unsigned)__cvta_generic_to_shared(tile + threadIdx.x * pitch)));
  }
  KERNEL matrices(const int*, int* out, int pitch) {
    __shared__ int4 tile[32 * 9];
    tile[threadIdx.x * pitch] = {};
    __syncwarp();
    unsigned a[4];
    float c[4] = {};
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"((unsigned)__cvta_generic_to_shared(tile + threadIdx.x * pitch)) : "memory");
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%4, %5}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
  KERNEL copies(const int* in, int*, int pitch) {
    __shared__ int4 tile[32 * 9];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;\n\tcp.async.wait_all;"
                 :: "r"((unsigned)__cvta_generic_to_shared(tile + threadIdx.x * pitch)),
                    "l"(in + 4 * threadIdx.x) : "memory");
  }
  KERNEL rolled(const int* in, int* out, int n) {
    int sum = 0;
    #pragma unroll 1
    for (int i = 0; i < n; ++i) sum += in[I + i % 1024 * 32];
    out[I] = sum;
  }
  KERNEL unrolled(const int* in, int* out, int) {
    out[I] = in[I] + in[I + 32] + in[I + 64] + in[I + 96];
  }
  KERNEL prefetching(const int* in, int* out, int ahead) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(in + I + ahead));
    out[I] = in[I];
  }
  KERNEL chased(const int* in, int* out, int) { out[I] = in[in[I] + I + 32]; }
  KERNEL twice(const volatile int* in, int* out, int n) {
    for (int pass = 0; pass < 2; ++pass) for (int i = I; i < n; i += 32) in[i];
  }
  KERNEL __launch_bounds__(1024) spilling(volatile int* p, int*, int) {
    int values[100];
    for (int i = 0; i < 100; ++i) values[i] = p[i];
    for (int i = 0; i < 100; ++i) p[i] = values[99 - i];
  })";

class Profile : public SimulatorTest {
 protected:
  // Runs a kernel on zeros, and keeps its record.
  void Run(const char* kernel, Shape shape, int argument = 0, size_t ints = 1 << 16) {
    const std::string path = testing::TempDir() + "profile" + std::to_string(getpid());
    const ScopedVariable profile("CROSSFUSE_SIMULATE_PROFILE", path.c_str());
    const CUdeviceptr in = Allocate<int>(ints);
    ASSERT_CU(cuMemsetD32(in, 0, ints));
    ASSERT_CU(Launch(Load(kSource, kernel), shape, in, Allocate<int>(ints), argument));
    ASSERT_CU(cuCtxSynchronize());
    std::ifstream file(path);
    ASSERT_TRUE(std::getline(file, record_));
    unlink(path.c_str());
  }
  // The number at a path of keys.
  template <typename... Keys>
  int64_t Count(Keys... keys) const {
    size_t at = 0;
    for (const std::string& key : {keys...}) at = record_.find('"' + key + "\":", at) + key.size();
    return std::stoll(record_.substr(at + 3));
  }

  std::string record_;
};

TEST_F(Profile, SectorsAndWidths) {
  Run("strided", {2, 64}, 1);
  EXPECT_EQ(Count("version"), 1);
  EXPECT_EQ(Count("read", "requests"), 4);
  EXPECT_EQ(Count("read", "sectors"), 16);
  EXPECT_EQ(Count("read", "efficient_sectors"), 16);
  EXPECT_EQ(Count("written", "bytes_by_width", "4"), 512);

  Run("strided", {2, 64}, 8);
  EXPECT_EQ(Count("read", "sectors"), 128);
  EXPECT_EQ(Count("read", "efficient_sectors"), 0);
  EXPECT_EQ(Count("read", "traffic_bytes"), 4096);
  EXPECT_EQ(Count("written", "sectors"), 16);

  Run("wide", {2, 64});
  EXPECT_EQ(Count("read", "bytes_by_width", "16"), 2048);
  EXPECT_EQ(Count("written", "efficient_sectors"), 64);
}

TEST_F(Profile, TrafficLeavesOutWhatTheCachesWouldServe) {
  Run("pairs", {1, 32});
  EXPECT_EQ(Count("read", "sectors"), 16);
  EXPECT_EQ(Count("read", "traffic_bytes"), 256);

  constexpr size_t kLarge = 2 << 20;
  Run("twice", {1, 32}, 4096, kLarge);
  EXPECT_EQ(Count("read", "traffic_bytes"), 4096 * 4);
  Run("twice", {1, 32}, 16384, kLarge);
  EXPECT_EQ(Count("read", "traffic_bytes"), 2 * 16384 * 4);
  Run("twice", {1, 32}, 16384, 16384);
  EXPECT_EQ(Count("read", "traffic_bytes"), 16384 * 4);
}

TEST_F(Profile, BankConflicts) {
  for (const auto [pitch, conflicts] : {std::pair(0, 0), {1, 0}, {2, 1}, {32, 31}, {33, 0}}) {
    Run("banks", {1, 32}, pitch);
    EXPECT_EQ(Count("shared_requests"), 1);
    EXPECT_EQ(Count("bank_conflicts"), conflicts) << pitch;
  }
  Run("wide_banks", {1, 32}, 1);
  EXPECT_EQ(Count("bank_conflicts"), 0);
  Run("wide_banks", {1, 32}, 2);
  EXPECT_EQ(Count("bank_conflicts"), 4);
}

TEST_F(Profile, AsynchronousCopies) {
  for (const auto [pitch, conflicts] : {std::pair(1, 0), {8, 4 * 7}, {9, 0}}) {
    Run("copies", {1, 32}, pitch);
    EXPECT_EQ(Count("read", "sectors"), 16);
    EXPECT_EQ(Count("bank_conflicts"), conflicts) << pitch;
  }
}

TEST_F(Profile, TensorCores) {
  Run("matrices", {3, 32}, 9);
  EXPECT_EQ(Count("tensor_core_products"), 3 * 16 * 8 * 16);
  EXPECT_EQ(Count("shared_requests"), 3 * 2);
  EXPECT_EQ(Count("bank_conflicts"), 0);
  // Rows that are 128 bytes apart all lie in four banks, for the store and for each tile's load.
  Run("matrices", {1, 32}, 8);
  EXPECT_EQ(Count("bank_conflicts"), 2 * 4 * 7);
}

TEST_F(Profile, InstructionsCountOnceForEachWarp) {
  Run("rolled", {1, 32}, 10);
  const int64_t ten = Count("instructions");
  Run("rolled", {1, 32}, 11);
  const int64_t each = Count("instructions") - ten;
  EXPECT_THAT(each, testing::AllOf(testing::Ge(5), testing::Le(16)));
  Run("rolled", {3, 33}, 20);
  EXPECT_EQ(Count("instructions"), 6 * (ten + 10 * each));
}

TEST_F(Profile, BytesInFlightAreThoseOfIndependentLoads) {
  Run("rolled", {132, 32}, 4);
  EXPECT_EQ(Count("bytes_in_flight_per_sm"), 128);
  Run("unrolled", {132, 32});
  EXPECT_EQ(Count("bytes_in_flight_per_sm"), 512);
  for (const auto [ahead, bytes] : {std::pair(0, 128), {32, 256}, {1 << 28, 128}}) {
    Run("prefetching", {132, 32}, ahead, 2 << 20);
    EXPECT_EQ(Count("bytes_in_flight_per_sm"), bytes) << ahead;
  }
  Run("chased", {132, 32});
  EXPECT_EQ(Count("bytes_in_flight_per_sm"), 128);
  Run("strided", {132 * 3, 1024}, 1, 1 << 19);
  EXPECT_EQ(Count("occupancy_percent"), 100);
  EXPECT_EQ(Count("bytes_in_flight_per_sm"), 2048 * 4);
}

TEST_F(Profile, RegistersAndSpillsAreTheCompilers) {
  Run("wide", {1, 1});
  EXPECT_EQ(Count("stack_bytes"), 0);
  Run("spilling", {1, 1});
  EXPECT_GT(Count("stack_bytes"), 100);
  EXPECT_THAT(Count("registers"), testing::AllOf(testing::Ge(32), testing::Le(64)));
}

TEST_F(Profile, ASampleIsScaledToTheGrid) {
  const ScopedVariable sample("CROSSFUSE_SIMULATE_SAMPLE", "10000");
  Run("wide", {4096, 128}, 0, 2 << 20);
  EXPECT_LT(Count("counted_blocks"), 500);
  EXPECT_EQ(Count("written", "traffic_bytes"), 8 << 20);
  CUdeviceptr address = 0;
  EXPECT_FAULT(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_VALUE, "only for use with");
}

}  // namespace
}  // namespace crossfuse::cudasim
