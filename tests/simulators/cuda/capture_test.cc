// Stream capture and graphs: what a replay does, and a planted fault for each rule.

#include <thread>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

const char* const kSource = "KERNEL append(int digit, int* p) { *p = *p * 10 + digit; }";

class Captures : public SimulatorTest {
 protected:
  void SetUp() override {
    SimulatorTest::SetUp();
    append_ = Load(kSource, "append");
    number_ = Upload<int>({0});
    ASSERT_CU(cuCtxSynchronize());
    ASSERT_CU(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
    ASSERT_CU(cuStreamCreate(&side_, CU_STREAM_NON_BLOCKING));
    ASSERT_CU(cuEventCreate(&event_, 0));
  }

  CUresult Append(int digit, CUstream stream) {
    return Launch(append_, {.stream = stream}, digit, number_);
  }
  void Begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    EXPECT_CU(cuStreamBeginCapture(stream_, mode));
  }
  CUresult End() { return cuStreamEndCapture(stream_, &graph_); }
  void Order(CUstream first, CUstream second) {
    EXPECT_CU(cuEventRecord(event_, first));
    EXPECT_CU(cuStreamWaitEvent(second, event_, 0));
  }
  CUresult Replay(int times = 1) {
    CUgraphExec executable = nullptr;
    EXPECT_CU(cuGraphInstantiate(&executable, graph_, 0));
    EXPECT_CU(cuGraphDestroy(graph_));
    for (int i = 0; i < times; ++i) EXPECT_CU(cuGraphLaunch(executable, stream_));
    EXPECT_CU(cuGraphExecDestroy(executable));
    return cuStreamSynchronize(stream_);
  }
  int Number() { return Download<int>(number_, 1)[0]; }
  void ExpectInvalidated() {
    EXPECT_FAULT(End(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "earlier error");
    EXPECT_EQ(graph_, nullptr);
  }
  // Tries an allocation on a new thread that is in this mode.
  CUresult AllocateOnThread(CUstreamCaptureMode mode) {
    CUresult result;
    std::thread([&] {
      CUdeviceptr address = 0;
      EXPECT_CU(cuCtxSetCurrent(context_));
      EXPECT_CU(cuThreadExchangeStreamCaptureMode(&mode));
      result = cuMemAlloc(&address, 4);
    }).join();
    return result;
  }

  CUfunction append_ = nullptr;
  CUdeviceptr number_ = 0;
  CUstream stream_ = nullptr, side_ = nullptr;
  CUevent event_ = nullptr;
  CUgraph graph_ = nullptr;
};

TEST_F(Captures, WorkRunsOnlyWhenReplayedWithTheArgumentsThatItHad) {
  int digit = 1;
  void* arguments[] = {&digit, &number_};
  CUstreamCaptureStatus status;
  Begin();
  ASSERT_CU(cuStreamIsCapturing(stream_, &status));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  for (; digit <= 2; ++digit) {
    ASSERT_CU(cuLaunchKernel(append_, 1, 1, 1, 1, 1, 1, 0, stream_, arguments, nullptr));
  }
  ASSERT_CU(End());
  size_t nodes = 0;
  ASSERT_CU(cuGraphGetNodes(graph_, nullptr, &nodes));
  EXPECT_EQ(nodes, 2);
  ASSERT_CU(cuCtxSynchronize());
  EXPECT_EQ(Number(), 0);
  ASSERT_CU(Replay(2));
  EXPECT_EQ(Number(), 1212);
}

TEST_F(Captures, BranchesRunNewestFirstBetweenTheForkAndTheJoin) {
  Begin();
  ASSERT_CU(Append(1, stream_));
  Order(stream_, side_);
  ASSERT_CU(Append(2, stream_));
  ASSERT_CU(Append(3, side_));
  Order(side_, stream_);
  ASSERT_CU(Append(4, stream_));
  ASSERT_CU(End());
  ASSERT_CU(Replay());
  EXPECT_EQ(Number(), 1324);
}

TEST_F(Captures, AForkThatIsNotJoined) {
  Begin();
  Order(stream_, side_);
  ASSERT_CU(Append(1, side_));
  EXPECT_FAULT(End(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "forked");
  Begin();
  Order(stream_, side_);
  EXPECT_FAULT(cuStreamEndCapture(side_, &graph_), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another");
  ExpectInvalidated();
}

TEST_F(Captures, WaitsAndQueriesInvalidateEvenARelaxedCapture) {
  constexpr CUresult kUnsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  int host = 0;
  const std::function<CUresult()> calls[] = {
      [&] { return cuStreamSynchronize(stream_); }, [&] { return cuStreamQuery(stream_); },
      [&] { return cuCtxSynchronize(); },
      [&] { return cuMemcpyHtoDAsync(number_, &host, 4, stream_); }};
  for (const auto& call : calls) {
    Begin(CU_STREAM_CAPTURE_MODE_RELAXED);
    EXPECT_FAULT(call(), kUnsupported, "cannot be captured");
    EXPECT_FAULT(Append(1, stream_), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "earlier error");
    ExpectInvalidated();
  }
  Begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  ASSERT_CU(cuEventRecord(event_, stream_));
  EXPECT_FAULT(cuEventQuery(event_), CUDA_ERROR_CAPTURED_EVENT, "recorded in a capture");
  ExpectInvalidated();
}

TEST_F(Captures, TheModesDecideWhoMayAllocate) {
  constexpr CUresult kUnsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  CUdeviceptr address = 0;
  Begin();
  EXPECT_CU(AllocateOnThread(CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_CU(AllocateOnThread(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  EXPECT_FAULT(AllocateOnThread(CU_STREAM_CAPTURE_MODE_GLOBAL), kUnsupported, "relaxed");
  ExpectInvalidated();

  Begin(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_CU(AllocateOnThread(CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_FAULT(cuMemAlloc(&address, 4), kUnsupported, "relaxed");
  CUmodule module = nullptr;
  EXPECT_FAULT(cuModuleLoadData(&module, Compile(kSource).data()), kUnsupported, "relaxed");
  ExpectInvalidated();

  Begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_CU(cuMemAlloc(&address, 4));
  EXPECT_CU(End());
}

TEST_F(Captures, TheLegacyStream) {
  EXPECT_FAULT(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL),
               CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "legacy");
  ASSERT_CU(cuStreamCreate(&stream_, CU_STREAM_DEFAULT));
  Begin();
  EXPECT_FAULT(Append(1, nullptr), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "legacy");
  ExpectInvalidated();
}

TEST_F(Captures, DependenciesCannotLeaveACapture) {
  ASSERT_CU(cuEventRecord(event_, side_));
  Begin();
  EXPECT_FAULT(cuStreamWaitEvent(stream_, event_, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
               "outside");
  ExpectInvalidated();

  Begin();
  ASSERT_CU(cuStreamBeginCapture(side_, CU_STREAM_CAPTURE_MODE_GLOBAL));
  ASSERT_CU(cuEventRecord(event_, side_));
  EXPECT_FAULT(cuStreamWaitEvent(stream_, event_, 0), CUDA_ERROR_STREAM_CAPTURE_MERGE, "different");
}

TEST_F(Captures, BeginAndEndMustPair) {
  EXPECT_FAULT(End(), CUDA_ERROR_ILLEGAL_STATE, "not capturing");
  Begin();
  EXPECT_FAULT(cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL),
               CUDA_ERROR_ILLEGAL_STATE, "already");
  std::thread([&] {
    EXPECT_FAULT(End(), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread");
  }).join();
}

TEST_F(Captures, AReplayOverFreedMemory) {
  Begin();
  ASSERT_CU(Append(1, stream_));
  ASSERT_CU(End());
  ASSERT_CU(cuMemFree(number_));
  EXPECT_FAULT(Replay(), CUDA_ERROR_ILLEGAL_ADDRESS, "freed");
}

TEST_F(Captures, AReplayOfAnUnloadedKernel) {
  CUmodule module = nullptr;
  ASSERT_CU(cuModuleLoadData(&module, Compile(kSource).data()));
  ASSERT_CU(cuModuleGetFunction(&append_, module, "append"));
  Begin();
  ASSERT_CU(Append(1, stream_));
  ASSERT_CU(End());
  ASSERT_CU(cuModuleUnload(module));
  EXPECT_FAULT(Replay(), CUDA_ERROR_LAUNCH_FAILED, "after its module was unloaded");
}

}  // namespace
}  // namespace crossfuse::cudasim
