// Each rule of the model has a kernel that breaks it.
#include <gmock/gmock.h>

#include <cmath>
#include <string>
#include <vector>

#include "simulators/ascend/entry_points.h"

namespace crossfuse::ascend::acl {

namespace {

using testing::Each;
using testing::HasSubstr;

constexpr int kElements = 64;
constexpr size_t kBytes = kElements * sizeof(float);

constexpr char kPrelude[] = R"(
#include "kernel_operator.h"
using namespace AscendC;
using E = HardEvent;
template <typename T = float>
LocalTensor<T> At(uint32_t address, uint32_t size = 64) { return {TPosition::VECCALC, address, size}; }
GlobalTensor<float> Far(float* p) { GlobalTensor<float> t; t.SetGlobalBuffer(p); return t; }
void Load(uint32_t to, float* from, uint32_t bytes = 256, uint16_t count = 1, uint8_t left = 0) {
  DataCopyPad(At(to), Far(from), {count, bytes, 0, 0, 0}, {false, left, 0, 0});
}
void Store(float* to, uint32_t from) { DataCopyPad(Far(to), At(from), {1, 256, 0, 0, 0}); }
template <E event> void Order() { SetFlag<event>(0); WaitFlag<event>(0); }
void Twice(uint32_t to, uint32_t a) { Add(At(to), At(a), At(a), 64); }
void Fill(uint32_t to, uint32_t x) { Duplicate(At<uint32_t>(to), x, 64); PipeBarrier<PIPE_V>(); }

using P = TPosition;
template <typename T = float>
LocalTensor<T> In(P position, uint32_t address = 0) { return {position, address, 512}; }
void Stage(float* p, uint16_t stride = 8) { DataCopy(In(P::A1), Far(p), {1, 8, 8, 0, stride, 16, 1, 0}); }
void Feed(P to, uint32_t at = 0) { LoadData(In(to, at), In(P::A1), {0, 1, 1, 0, 0, false, 0}); }
void Operands(float* p) { Stage(p); Order<E::MTE2_MTE1>(); Feed(P::A2); Feed(P::B2); }
void Ready(float* p) { Operands(p); Order<E::MTE1_M>(); }
void Multiply(bool first = true, uint16_t m = 8, uint16_t k = 8) {
  Mmad(In(P::CO1), In(P::A2), In(P::B2), {m, 8, k, 0, false, first});
}
void Fix(float* p, uint32_t stride = 8) { Fixpipe(Far(p), In(P::CO1), {8, 8, 16, stride, false}); }
)";

struct Kernel {
  const char *name, *body, *message;
};

constexpr Kernel kKernels[] = {
    {"sound", "Load(0, p); Order<E::MTE2_V>(); Twice(256, 0); Order<E::V_MTE3>(); Store(p, 256);"},
    {"unwritten", "Twice(256, 0); Order<E::V_MTE3>(); Store(p, 256);"},

    {"past_the_buffer", "Twice(192 * 1024 - 128, 0);", "unified buffer of 196608"},
    {"past_a_tensor", "Add(At(0, 8), At(256), At(256), 64);", "uses 256 bytes of a tensor of 32"},
    {"in_the_reserve",
     "Fill(0, 0); Twice(190 * 1024, 0);"
     "Select(At(256), At<uint8_t>(0), At(0), 0.f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 64);",
     "Select on pipe V writes byte 194560"},
    {"past_an_allocation", "Load(0, p + 1);", "not all this device's memory"},
    {"scalar_past_an_allocation", "ReadGmByPassDCache((int32_t*)p + 64);", "not all this device's"},
    {"misaligned_vector", "Twice(256, 16);", "not aligned to 32"},
    {"misaligned_transfer", "Load(4, p);", "not aligned to 32"},
    {"misaligned_scalar", "ReadGmByPassDCache((int32_t*)((char*)p + 2));", "not aligned to 4"},
    {"partial_overlap", "Twice(32, 0);", "partly overlaps"},

    {"bf16_add", "auto t = At<bfloat16_t>(0); Add(t, t, t, 64);", "Add does not take bfloat16_t"},
    {"i64_add", "auto t = At<int64_t>(0); Add(t, t, t, 64);", "Add does not take int64_t"},
    {"i32_and", "auto t = At<int32_t>(0); And(t, t, t, 64);", "And does not take int32_t"},
    {"i32_less", "auto t = At<int32_t>(0); Compare(At<uint8_t>(256), t, t, CMPMODE::LT, 64);",
     "only for equality"},
    {"i8_to_float", "Cast(At(256), At<int8_t>(0), RoundMode::CAST_NONE, 64);",
     "does not take int8_t to float"},
    {"float_past_the_cache", "ReadGmByPassDCache(p);", "does not take float"},

    {"too_many_blocks", "Load(0, p, 4, 4096);", "the most is 4095"},
    {"too_long_a_block", "Load(0, p, 1 << 21);", "blocks of 2097152 bytes"},
    {"part_of_an_element", "Load(0, p, 6);", "blocks of 6 bytes of float"},
    {"too_much_padding", "Load(0, p, 4, 1, 9);", "more than 32 bytes"},
    {"ragged_copy", "DataCopy(At(256), At(0), 9);", "not a multiple of 32"},
    {"ragged_compare", "Compare(At<uint8_t>(256), At(0), At(0), CMPMODE::LT, 32);",
     "not a multiple of 256"},
    {"wide_shift", "auto t = At<int32_t>(0); ShiftLeft(t, t, 33, 64);", "outside 0 to 32"},
    {"long_repeat", "WholeReduceSum(At(256), At(0), 65, 1, 1, 1, 8);", "65 lanes"},
    {"gather_splits", "Fill(0, 2); Gather(At(512), At(256), At<uint32_t>(0), 0, 64);", "splits"},
    {"gather_in_place", "Fill(0, 0); Gather(At(256), At(256), At<uint32_t>(0), 0, 64);",
     "its own result"},

    {"compute_before_load", "Load(0, p); Twice(256, 0);", "pipe MTE2 may still be writing"},
    {"store_before_compute", "Twice(256, 0); Store(p, 256);", "pipe V may still be writing"},
    {"load_over_an_operand", "Twice(256, 0); Load(0, p);", "pipe V may still be reading"},
    {"compute_over_a_store", "Fill(256, 0); Order<E::V_MTE3>(); Store(p, 256); Twice(256, 0);",
     "pipe MTE3 may still be reading"},
    {"no_vector_barrier", "Twice(256, 0); Twice(512, 256);", "pipe V may still be writing"},
    {"two_loads", "Load(0, p); Load(0, p);", "pipe MTE2 may still be writing"},
    {"scalar_before_vector", "Twice(256, 0); At(256).GetValue(3);", "pipe V may still be writing"},
    {"vector_before_scalar", "At(0).SetValue(0, 1); Twice(256, 0);", "pipe S may still be writing"},
    {"flag_set_too_early",
     "SetFlag<E::MTE2_V>(0); Load(0, p); WaitFlag<E::MTE2_V>(0); Twice(256, 0);",
     "pipe MTE2 may still be writing"},
    {"wait_with_no_set", "WaitFlag<E::V_MTE3>(1);", "would never end"},
    {"set_twice", "SetFlag<E::V_S>(1); SetFlag<E::V_S>(1);", "set twice"},
    {"left_set", "SetFlag<E::V_S>(1);", "still set"},
    {"no_such_event", "SetFlag<E::V_S>(8);", "no event 8"},

    {"cube_on_vectors", "Feed(P::A2);", "needs pipe MTE1, and the kernel is for a vector core"},
    {"store_of_nothing", "Store(p, 0);", "nothing has written"},
    {"scalar_read_of_nothing", "At(0).GetValue(0);", "nothing has written"},
};

constexpr Kernel kCubeKernels[] = {
    {"product",
     "Ready(p); Multiply(); PipeBarrier<PIPE_M>(); Multiply(false); Order<E::M_FIX>(); Fix(p);"},

    {"vectors_on_a_cube", "Twice(256, 0);", "Add needs pipe V, and the kernel is for a cube core"},
    {"no_unified_buffer", "Load(0, p);", "which this kind of core lacks"},
    {"wrong_buffer", "Mmad(In(P::CO1), In(P::B2), In(P::A2), {8, 8, 8, 0, false, true});",
     "in L0B, and needs it in L0A"},
    {"past_l0a", "Feed(P::A2, 65536 - 512);", "of L0A of 65536"},
    {"misaligned_fractal", "Feed(P::B2, 32);", "not aligned to 512"},
    {"no_stride", "Stage(p, 0);", "srcDValue is 0"},
    {"staging_past_an_allocation", "Stage(p, 9);", "not all this device's memory"},
    {"transposed_words", "LoadData(In(P::A2), In(P::A1), {0, 1, 1, 0, 0, true, 0});",
     "does not take or transpose float"},
    {"overlapping_squares", "LoadDataWithTranspose(In(P::A2), In(P::A1), {0, 2, 1, 0, 0});",
     "overlaps its own result"},
    {"unsigned_bytes",
     "Mmad(In<int32_t>(P::CO1), In<uint8_t>(P::A2), In<uint8_t>(P::B2), {8, 8, 8, 0, false, "
     "true});",
     "does not take uint8_t"},
    {"one_row", "Ready(p); Multiply(true, 1);", "plain vector"},
    {"unfed_fractal", "Ready(p); Multiply(true, 8, 9);", "byte 512 of L0B, which nothing has"},
    {"unstarted_sums", "Ready(p); Multiply(false);", "of L0C, which nothing has written"},
    {"overlapping_rows", "Fix(p, 7);", "Fixpipe overlaps"},

    {"feed_before_staging", "Stage(p); Feed(P::A2);", "pipe MTE2 may still be writing"},
    {"staging_over_a_feed", "Operands(p); Stage(p);", "may still be"},
    {"product_before_feed", "Operands(p); Multiply();", "pipe MTE1 may still be writing"},
    {"two_small_products", "Ready(p); Multiply(); Multiply(false);", "pipe M may still be writing"},
    {"feed_over_a_product", "Ready(p); PipeBarrier<PIPE_MTE1>(); Multiply(); Feed(P::A2);",
     "pipe M may still be reading"},
    {"store_before_product", "Ready(p); Multiply(); Fix(p);", "pipe M may still be writing"},
    {"product_over_a_store",
     "Ready(p); Multiply(); PipeBarrier<PIPE_M>(); Order<E::M_FIX>(); Fix(p); Multiply();",
     "pipe FIX may still be reading"},
};

// The binary, or else the log.
std::pair<Error, std::string> Compile(const std::string& source) {
  Handle program = nullptr;
  const char* options[] = {"--npu-arch=dav-2201"};
  EXPECT_EQ(aclrtcCreateProg(&program, (kPrelude + source).c_str(), "test", 0, nullptr, nullptr),
            0);
  const Error error = aclrtcCompileProg(program, 1, options);
  size_t size = 0;
  (error ? aclrtcGetCompileLogSize : aclrtcGetBinDataSize)(program, &size);
  std::string bytes(size, '\0');
  (error ? aclrtcGetCompileLog : aclrtcGetBinData)(program, bytes.data());
  aclrtcDestroyProg(&program);
  return {error, bytes};
}

class AscendModel : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    std::string source;
    const auto add = [&](const std::string& kind, const Kernel& kernel) {
      source += "extern \"C\" __global__ " + kind + " void " + kernel.name + "(float* p) {" +
                kernel.body + "}\n";
    };
    for (const Kernel& kernel : kKernels) add("__vector__", kernel);
    for (const Kernel& kernel : kCubeKernels) add("__cube__", kernel);
    const auto [error, image] = Compile(source);
    ASSERT_EQ(error, 0) << image;
    ASSERT_THAT(aclInit(nullptr), testing::AnyOf(0, kAlreadyInitialized));
    ASSERT_EQ(aclrtSetDevice(0), 0);
    LoadOption magic{kMagicOption, {kAiCoreElfMagic}};
    const LoadOptions options{&magic, 1};
    ASSERT_EQ(aclrtBinaryLoadFromData(image.data(), image.size(), &options, &binary_), 0);
  }

  AscendModel() { aclrtMalloc(&memory_, kBytes, AllocationPolicy::kHugePagesFirst); }

  void Launch(const char* name) {
    Handle function = nullptr;
    ASSERT_EQ(aclrtBinaryGetFunction(binary_, name, &function), 0);
    ASSERT_EQ(aclrtLaunchKernelWithHostArgs(function, 1, nullptr, nullptr, &memory_, 8, nullptr, 0),
              0);
  }
  void Upload(float x) {
    const std::vector<float> elements(kElements, x);
    ASSERT_EQ(aclrtMemcpy(memory_, kBytes, elements.data(), kBytes, CopyKind::kToDevice), 0);
  }
  std::vector<float> Download() {
    std::vector<float> elements(kElements);
    EXPECT_EQ(aclrtMemcpy(elements.data(), kBytes, memory_, kBytes, CopyKind::kToHost), 0);
    return elements;
  }

  static inline Handle binary_ = nullptr;
  void* memory_ = nullptr;
};

TEST_F(AscendModel, NamesEachBrokenRule) {
  std::vector<Kernel> kernels(std::begin(kKernels), std::end(kKernels));
  kernels.insert(kernels.end(), std::begin(kCubeKernels), std::end(kCubeKernels));
  for (const Kernel& kernel : kernels) {
    if (kernel.message == nullptr) continue;
    SCOPED_TRACE(kernel.name);
    Launch(kernel.name);
    ASSERT_EQ(aclrtSynchronizeStream(nullptr), kVectorCoreException);
    EXPECT_THAT(aclGetRecentErrMsg(), HasSubstr(kernel.message));
  }
}

TEST_F(AscendModel, AccumulatesProducts) {
  Upload(3);
  Launch("product");
  ASSERT_EQ(aclrtSynchronizeStream(nullptr), 0);
  EXPECT_THAT(Download(), Each(2 * 8 * 3 * 3));
}

TEST_F(AscendModel, RunsOnlyWhenWaitedForAndCountsBytes) {
  uint64_t before[3], after[3];
  aclsimGetTraffic(before);
  Upload(3);
  Launch("sound");
  EXPECT_THAT(Download(), Each(3));
  ASSERT_EQ(aclrtSynchronizeStream(nullptr), 0);
  EXPECT_THAT(Download(), Each(6));
  aclsimGetTraffic(after);
  EXPECT_THAT(after, testing::ElementsAre(before[0] + kBytes, before[1] + kBytes, before[2]));
}

TEST_F(AscendModel, PoisonsUnwrittenMemory) {
  EXPECT_THAT(Download(), Each(testing::IsNan()));
  Upload(3);
  Launch("sound");
  Launch("unwritten");
  ASSERT_EQ(aclrtSynchronizeStream(nullptr), 0);
  EXPECT_THAT(Download(), Each(testing::IsNan()));
}

TEST_F(AscendModel, ChecksCopiesAndLifetimes) {
  char host[kBytes] = {};
  char* const device = static_cast<char*>(memory_);
  EXPECT_EQ(aclrtMemcpy(device, 8, host, 16, CopyKind::kToDevice), kInvalidParameter);
  EXPECT_EQ(aclrtMemcpy(device + 1, kBytes, host, kBytes, CopyKind::kToDevice), kInvalidParameter);
  EXPECT_EQ(aclrtMemcpy(host, 8, device, 8, CopyKind::kToDevice), kInvalidParameter);
  EXPECT_EQ(aclrtMemcpyAsync(device, 8, device + 8, 8, CopyKind::kOnDevice, nullptr),
            kInvalidParameter);
  Launch("sound");
  ASSERT_EQ(aclrtFree(memory_), 0);
  EXPECT_EQ(aclrtSynchronizeStream(nullptr), kVectorCoreException);
}

TEST(AscendCompiler, RefusesDoublesAndMixedTypes) {
  const auto [error, log] = Compile("double x; void F() { Add(At(0), At(0), At<half>(0), 1); }");
  EXPECT_NE(error, 0);
  EXPECT_THAT(log, HasSubstr("poisoned"));
  EXPECT_THAT(log, HasSubstr("no matching function"));
}

TEST(AscendCompiler, RefusesScalarCastsBetweenFloatsAndUnsignedTypes) {
  for (const char* source :
       {"float F(bool x) { return (float)x; }", "float F(uint8_t x) { return x; }",
        "uint32_t F(float x) { return (uint32_t)x; }"}) {
    const auto [error, log] = Compile(source);
    EXPECT_NE(error, 0) << source;
    EXPECT_THAT(log, HasSubstr("floating and unsigned integer variable is not allowed, in _Z1F"));
  }
  EXPECT_EQ(Compile("float F(bool x) { return (float)(int32_t)x; }").first, 0);
}

}  // namespace
}  // namespace crossfuse::ascend::acl
