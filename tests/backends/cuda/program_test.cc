// Programs on two simulated GPUs, as a framework runs them: on its streams, threads and graphs.
#include <cuda.h>

#include <thread>

#include "core/graphs.h"

namespace crossfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

#define ASSERT_CUDA(call) ASSERT_EQ(call, CUDA_SUCCESS)

Device* Gpu(int index) { return FindDevice(absl::StrCat("cuda:", index)).value(); }

bool HasContext(int index) {
  unsigned flags = 0;
  int active = 0;
  EXPECT_EQ(cuDevicePrimaryCtxGetState(index, &flags, &active), CUDA_SUCCESS);
  return active != 0;
}

// Like a framework's, its memory outlives the graphs that use it.
struct Framework : Host {
  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    return kept.emplace_back(Host::Allocate(dtype, sizes, strides, device).value());
  }
  std::optional<xf_stream> Stream() override { return stream; }
  void OnLaunch(const LaunchInfo& launch) override { launched.push_back(launch.name); }

  CUstream stream = nullptr;
  std::vector<Tensor> kept;
  std::vector<std::string> launched;
};

// This comes first, before any other test makes a context.
TEST(Devices, TakeAContextOnlyWhenUsedAndKeepTheirMemoryApart) {
  Device *first = Gpu(0), *second = Gpu(1);
  EXPECT_FALSE(HasContext(0) || HasContext(1));
  const Graph graph = Parse("x = input f32[5, 70]\noutput reduce(sum, x, [1])");
  ExpectSameAsReference(*Program::Create(graph, second, {.offload = true}).value(),
                        InputsOf(graph));
  EXPECT_FALSE(HasContext(0));
  EXPECT_TRUE(HasContext(1));

  const Tensor misplaced = InputsOf(graph)[0].CopyTo(second).value();
  EXPECT_THAT(Program::Create(graph, first).value()->Run({{misplaced}}).status().message(),
              HasSubstr("input 0 is on cuda:1"));
  std::vector<std::jthread> threads;
  for (Device* device : {first, second, first, second}) {
    threads.emplace_back([&graph, device] {
      ExpectSameAsReference(*Program::Create(graph, device, {.offload = true}).value(),
                            InputsOf(graph));
    });
  }
}

class Borrowing : public testing::Test {
 protected:
  void SetUp() override {
    CUcontext context = nullptr;
    ASSERT_CUDA(cuDevicePrimaryCtxRetain(&context, Gpu(0)->index()));
    ASSERT_CUDA(cuCtxSetCurrent(context));
    ASSERT_CUDA(cuStreamCreate(&host.stream, CU_STREAM_NON_BLOCKING));
  }
  void TearDown() override { ASSERT_CUDA(cuStreamDestroy(host.stream)); }

  static std::vector<Tensor> OnGpu(std::vector<Tensor> tensors) {
    for (Tensor& tensor : tensors) tensor = tensor.CopyTo(Gpu(0)).value();
    return tensors;
  }
  std::vector<double> Await(const Tensor& tensor) const {
    EXPECT_EQ(cuStreamSynchronize(host.stream), CUDA_SUCCESS);
    return Values(tensor.CopyTo(nullptr).value());
  }

  Framework host;
};

TEST_F(Borrowing, AFirstCallCanBeCapturedAndIsTunedOnlyAfterwards) {
  const auto program = Program::Create(Parse(R"(
      x = input f32[4, 8]
      update x = add(x, 1))"),
                                       Gpu(0), {.autotune = true})
                           .value();
  const Tensor one = Filled(DType::kF32, {4, 8});
  std::fill_n(static_cast<float*>(one.data()), 32, 1.0f);
  const std::vector<Tensor> inputs = OnGpu({one});

  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  ASSERT_CUDA(cuStreamBeginCapture(host.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  ASSERT_EQ(program->Run({inputs}, &host).status(), absl::OkStatus());
  // Meanwhile another thread compiles, allocates and waits, on a stream of its own.
  std::jthread([] {
    const Graph other = Parse("x = input i32[9]\noutput neg(x)");
    ExpectSameAsReference(*Program::Create(other, Gpu(0), {.offload = true}).value(),
                          InputsOf(other));
  }).join();
  ASSERT_CUDA(cuStreamEndCapture(host.stream, &graph));
  EXPECT_THAT(Await(inputs[0]), Each(1));
  ASSERT_CUDA(cuGraphInstantiateWithFlags(&replay, graph, 0));
  ASSERT_CUDA(cuGraphLaunch(replay, host.stream));
  EXPECT_THAT(Await(inputs[0]), Each(2));

  ASSERT_EQ(program->Run({inputs}, &host).status(), absl::OkStatus());
  EXPECT_THAT(Await(inputs[0]), Each(3));
  // The graph's kernel may have lost the race, and must still be there.
  ASSERT_CUDA(cuGraphLaunch(replay, host.stream));
  EXPECT_THAT(Await(inputs[0]), Each(4));
  ASSERT_CUDA(cuGraphExecDestroy(replay));
  ASSERT_CUDA(cuGraphDestroy(graph));
}

TEST_F(Borrowing, WhatACapturedRunTookFromThePoolStaysItsOwn) {
  const Graph graph = Parse("x = input f32[123]\noutput neg(x)");
  const auto program = Program::Create(graph, Gpu(0)).value();
  const std::vector<Tensor> inputs = OnGpu(InputsOf(graph));
  CUgraph captured = nullptr;
  ASSERT_CUDA(cuStreamBeginCapture(host.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const void* written_by_replays = program->Run({inputs}, &host).value()[0].base;
  ASSERT_CUDA(cuStreamEndCapture(host.stream, &captured));
  host.kept.clear();
  EXPECT_NE(program->Run({inputs}, &host).value()[0].base, written_by_replays);
  ASSERT_CUDA(cuStreamSynchronize(host.stream));
  ASSERT_CUDA(cuGraphDestroy(captured));
}

TEST_F(Borrowing, ALargeMatmulGoesToTheLibraryWithItsOperandsInPlace) {
  const Graph graph = Parse(R"(
      a = input f16[40, 33]
      b = input f16[36, 32]
      output matmul(slice(a, [0, 1], [1, 1], [40, 32]), permute(b, [1, 0])))");
  const std::vector<Tensor> inputs = InputsOf(graph), placed = OnGpu(inputs);
  const auto outputs = Program::Create(graph, Gpu(0)).value()->Run({placed}, &host);
  ASSERT_EQ(outputs.status(), absl::OkStatus());
  EXPECT_THAT(host.launched, ElementsAre("matmul"));
  EXPECT_EQ(Await((*outputs)[0]), Values(RunReference(graph, {inputs}).value()[0]));
}

TEST_F(Borrowing, TheDevicesClockCoversTheWorkOnTheStream) {
  const auto program = Program::Create(Parse("x = input i32[9]\noutput neg(x)"), Gpu(0)).value();
  const std::vector<Tensor> inputs = OnGpu(InputsOf(program->graph()));
  const auto work = [&] { return program->Run({inputs}, &host).status(); };
  EXPECT_GT(Gpu(0)->Time(work, host.stream).value(), 0);
  EXPECT_EQ(cuStreamQuery(host.stream), CUDA_SUCCESS);
}

}  // namespace
}  // namespace crossfuse::test
