// Failed checks on a simulated GPU whose kernels fill records, and the pool's memory on its
// streams.
#include <cstdlib>
#include <thread>

#include "core/graphs.h"

namespace crossfuse::test {
namespace {

using testing::ExitedWithCode;
using testing::HasSubstr;

Device* Gpu() { return FindDevice(std::getenv("CROSSFUSE_SIMULATE")).value(); }

const xf_streams_extension& Streams() {
  return *static_cast<const xf_streams_extension*>(
      Gpu()->plugin().table().extension(XF_EXTENSION_STREAMS, 1));
}

// It lends a stream of its own, and leaves memory to the pool.
struct Lender : Host {
  Lender() { EXPECT_EQ(Streams().stream_create(Gpu()->handle(), &stream, nullptr), XF_OK); }
  std::optional<xf_stream> Stream() override { return stream; }
  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    absl::StatusOr<Tensor> tensor = Host::Allocate(dtype, sizes, strides, device);
    given.push_back(tensor->base);
    return tensor;
  }

  void OnLaunch(const LaunchInfo& launch) override { launched.emplace_back(launch.name); }

  xf_stream stream = nullptr;
  std::vector<std::string> launched;
  std::vector<void*> given;
};

std::vector<Tensor> OnGpu(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.CopyTo(Gpu()).value();
  return tensors;
}

// The first two checks share a kernel, and the last comes in another.
constexpr absl::string_view kLookups = R"(symbol n
    i = input i64[300]
    j = input i64[300]
    table = input i64[n]
    other = input i64[7]
    picked = gather(table, [i], [0])
    more = gather(other, [j], [0])
    output rem(other, broadcast(reduce(min, mul(picked, more), [0]), [7], [])))";

std::vector<Tensor> With(int input, int at, int64_t value) {
  std::vector<Tensor> inputs = InputsOf(Parse(kLookups), {10});
  static_cast<int64_t*>(inputs[input].data())[at] = value;
  return inputs;
}

TEST(Checks, AreNamedExactlyWhenTheHostWaitsAndTheDeviceGoesOn) {
  const auto program = Program::Create(Parse(kLookups), Gpu(), {.offload = true}).value();
  const auto error = [&](const std::vector<Tensor>& inputs) {
    return program->Run({inputs}).status().ToString();
  };
  EXPECT_EQ(error(With(0, 299, 12)),
            "OUT_OF_RANGE: gather: index 12 is out of range for size 10, at line 7");
  EXPECT_EQ(error(With(1, 40, -3)),
            "OUT_OF_RANGE: gather: index -3 is out of range for size 7, at line 8");
  EXPECT_EQ(error(With(2, 1, 0)), "OUT_OF_RANGE: rem: integer division by zero, at line 9");
  // A bad index reads element 0, and the division by that is not the cause.
  const std::vector<Tensor> both = With(0, 5, 10);
  *static_cast<int64_t*>(both[2].data()) = 0;
  EXPECT_THAT(error(both), HasSubstr("index 10 is out of range"));
  ExpectSameAsReference(*program, With(0, 0, 9));
}

TEST(Checks, ThreadsThatShareAProgramGetTheirOwnErrors) {
  const auto program = Program::Create(Parse(kLookups), Gpu(), {.offload = true}).value();
  std::vector<std::jthread> threads;
  for (int index : {1, 20, 30}) {
    threads.emplace_back([&program, index] {
      const std::vector<Tensor> inputs = With(0, 7, index);
      const absl::Status want = RunReference(program->graph(), {inputs}).status();
      for (int call = 0; call < 20; ++call) ASSERT_EQ(program->Run({inputs}).status(), want);
    });
  }
}

TEST(Checks, ThatFailInAutotuningOnABorrowedStreamAreAnErrorOfThatCall) {
  const Graph graph = Parse("i = input i64[4096]\nx = input f32[6]\noutput gather(x, [i], [0])");
  const auto program = Program::Create(graph, Gpu(), {.autotune = true}).value();
  const std::vector<Tensor> inputs = InputsOf(graph);
  static_cast<int64_t*>(inputs[0].data())[9] = 6;
  Lender host;
  EXPECT_EQ(program->Run({OnGpu(inputs)}, &host).status().message(),
            "gather: index 6 is out of range for size 6, at line 4");
  EXPECT_EQ(Gpu()->Synchronize(host.stream), absl::OkStatus());
}

// The exit status says whether the framework's own wait, and then another call, failed as they
// must.
void FailOnABorrowedStream(int64_t index) {
  const auto program = Program::Create(Parse(kLookups), Gpu()).value();
  const std::vector<Tensor> good = OnGpu(With(0, 0, 0)), bad = OnGpu(With(1, 123, index));
  Lender host;
  const auto wait = [&] {
    return Gpu()->plugin().table().synchronize(Gpu()->handle(), host.stream, nullptr);
  };
  bool right = program->Run({good}, &host).ok() && wait() == XF_OK;
  right &= program->Run({bad}, &host).ok() && wait() == XF_INTERNAL;
  right &= program->Run({good}, &host).status().message() ==
           absl::StrCat("gather: index ", index, " is out of range for size 7, at line 8; ",
                        "that earlier launch has stopped ", Gpu()->id());
  std::_Exit(right ? 0 : 1);
}

TEST(Checks, OnABorrowedStreamStopTheDeviceAndPrintTheError) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (int64_t index : {int64_t{100}, INT64_MIN}) {
    EXPECT_EXIT(
        FailOnABorrowedStream(index), ExitedWithCode(0),
        absl::StrCat("ssertion `gather: index ", index, " is out of range for size 7, at line 8"));
  }
}

// It needs a temporary between two kernels.
constexpr absl::string_view kTwoKernels = R"(x = input f32[64, 300]
    output sub(x, broadcast(reduce(max, reduce(sum, x, [1]), [0]), [64, 300], [])))";

TEST(Pool, ReusesMemoryWithinAStreamAndNeverAcrossStreams) {
  const auto program = Program::Create(Parse(kTwoKernels), Gpu()).value();
  const std::vector<Tensor> inputs = OnGpu(InputsOf(program->graph()));
  Lender first, second;
  ASSERT_TRUE(program->Run({inputs}, &first).ok());
  const std::vector<void*> used = std::exchange(first.given, {});
  ASSERT_GE(used.size(), 2);
  ASSERT_TRUE(program->Run({inputs}, &second).ok());
  second.given.push_back(Tensor::Empty(DType::kF32, {64, 300}, {}, Gpu())->base);
  for (void* base : second.given) EXPECT_THAT(used, testing::Not(testing::Contains(base)));
  ASSERT_TRUE(program->Run({inputs}, &first).ok());
  EXPECT_THAT(first.given, testing::IsSubsetOf(used));
  for (Lender* host : {&first, &second}) ASSERT_TRUE(Gpu()->Synchronize(host->stream).ok());
}

TEST(Pool, GivesAnyoneWhatARunThatWaitedHasFreed) {
  const Graph graph = Parse("x = input f32[777]\noutput neg(x)");
  const std::vector<Tensor> inputs = OnGpu(InputsOf(graph));
  const void* freed = Program::Create(graph, Gpu()).value()->Run({inputs}).value()[0].base;
  EXPECT_EQ(Tensor::Empty(DType::kF32, {777}, {}, Gpu())->base, freed);
}

TEST(Pool, KeepsAnInputThatIsDroppedWhileItsRunIsQueued) {
  const auto program = Program::Create(Parse(kTwoKernels), Gpu()).value();
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  Lender host;
  const Tensor result = program->Run({OnGpu(inputs)}, &host).value()[0];
  const std::vector<Tensor> next = OnGpu({Filled(DType::kF32, {64, 300}, {}, 7)});
  ASSERT_EQ(Gpu()->Synchronize(host.stream), absl::OkStatus());
  EXPECT_EQ(Values(result.CopyTo(nullptr).value()),
            Values(RunReference(program->graph(), {inputs}).value()[0]));
}

TEST(Pool, WaitsForABorrowedStreamBeforeItFreesEvenIfThatIsGone) {
  const auto program = Program::Create(Parse(kTwoKernels), Gpu()).value();
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  Lender host;
  const Tensor result = program->Run({OnGpu(inputs)}, &host).value()[0];
  Streams().stream_destroy(Gpu()->handle(), host.stream);
  EXPECT_TRUE(absl::IsResourceExhausted(Gpu()->Allocate(int64_t{1} << 50).status()));
  EXPECT_EQ(Values(result.CopyTo(nullptr).value()),
            Values(RunReference(program->graph(), {inputs}).value()[0]));
}

TEST(Library, TakesALargeMatmulOnEachStreamUnlessItIsTurnedOff) {
  const Graph graph = Parse(R"(
      a = input bf16[2, 40, 33]
      b = input bf16[2, 36, 32]
      output matmul(slice(a, [0, 0, 1], [1, 1, 1], [2, 40, 32]), permute(b, [0, 2, 1])))");
  const std::vector<Tensor> inputs = InputsOf(graph), placed = OnGpu(inputs);
  for (const bool library : {true, false}) {
    const auto program = Program::Create(graph, Gpu(), {.library = library}).value();
    for (Lender hosts[2]; Lender & host : hosts) {
      const auto outputs = program->Run({placed}, &host);
      ASSERT_EQ(outputs.status(), absl::OkStatus());
      ASSERT_EQ(Gpu()->Synchronize(host.stream), absl::OkStatus());
      EXPECT_THAT(host.launched, testing::ElementsAre(library ? "matmul" : "dot"));
      EXPECT_EQ(Values((*outputs)[0].CopyTo(nullptr).value()),
                Values(RunReference(graph, {inputs}).value()[0]));
    }
  }
}

}  // namespace
}  // namespace crossfuse::test
