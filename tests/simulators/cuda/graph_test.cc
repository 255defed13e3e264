// Graphs that are built node by node, and a planted fault for each rule.

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

const char* const kSource = R"(
  KERNEL append(int digit, int* p) { *p = *p * 10 + digit; }
  KERNEL waits(int digit, int* p) {
  #if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
  #endif
    *p = *p * 10 + digit;
  })";

constexpr CUgraphEdgeData kProgrammatic = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                           .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};

class Graphs : public SimulatorTest {
 protected:
  void SetUp() override {
    SimulatorTest::SetUp();
    function_ = Load(kSource, "append");
    number_ = Upload<int>({0});
    ASSERT_CU(cuGraphCreate(&graph_, 0));
  }

  CUDA_KERNEL_NODE_PARAMS Appending(int digit) {
    digit_ = digit;
    return {function_, 1, 1, 1, 1, 1, 1, 0, arguments_};
  }
  CUgraphNode Add(int digit, CUgraphNode after = nullptr) {
    CUgraphNode node = nullptr;
    const CUDA_KERNEL_NODE_PARAMS parameters = Appending(digit);
    EXPECT_CU(cuGraphAddKernelNode(&node, graph_, &after, after != nullptr, &parameters));
    return node;
  }
  CUresult Update(CUgraphNode node, int digit) {
    const CUDA_KERNEL_NODE_PARAMS parameters = Appending(digit);
    return cuGraphExecKernelNodeSetParams(instance_, node, &parameters);
  }
  CUresult Run() {
    EXPECT_CU(cuGraphInstantiate(&instance_, graph_, 0));
    EXPECT_CU(cuGraphLaunch(instance_, nullptr));
    return cuCtxSynchronize();
  }
  int Number() { return Download<int>(number_, 1)[0]; }

  CUfunction function_ = nullptr;
  int digit_ = 0;
  CUdeviceptr number_ = 0;
  void* arguments_[2] = {&digit_, &number_};
  CUgraph graph_ = nullptr;
  CUgraphExec instance_ = nullptr;
};

TEST_F(Graphs, NodesWithNoEdgeRunInTheLeastLikelyOrder) {
  Add(2, Add(1));
  Add(3);
  ASSERT_CU(Run());
  EXPECT_EQ(Number(), 312);
}

TEST_F(Graphs, AnUpdateChangesOnlyLaterLaunchesOfThatInstance) {
  const CUgraphNode second = Add(2, Add(1));
  ASSERT_CU(cuGraphInstantiate(&instance_, graph_, 0));
  ASSERT_CU(cuGraphLaunch(instance_, nullptr));
  ASSERT_CU(Update(second, 7));
  ASSERT_CU(cuGraphLaunch(instance_, nullptr));
  ASSERT_CU(cuGraphExecDestroy(instance_));
  ASSERT_CU(Run());
  EXPECT_EQ(Number(), 121712);
}

TEST_F(Graphs, AnUpdateNeedsANodeThatTheOriginalStillHas) {
  const CUgraphNode node = Add(1);
  ASSERT_CU(cuGraphInstantiate(&instance_, graph_, 0));
  EXPECT_FAULT(Update(Add(2), 3), CUDA_ERROR_INVALID_VALUE, "not a node");
  ASSERT_CU(cuGraphDestroy(graph_));
  EXPECT_FAULT(Update(node, 3), CUDA_ERROR_INVALID_HANDLE, "not a live graph");
}

TEST_F(Graphs, ANodeIsCheckedAsALaunchIs) {
  CUgraphNode node = nullptr;
  CUDA_KERNEL_NODE_PARAMS parameters = Appending(1);
  parameters.blockDimX = 2048;
  EXPECT_FAULT(cuGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters),
               CUDA_ERROR_INVALID_VALUE, "block");
}

TEST_F(Graphs, AnEdgeIsWellFormedAndNew) {
  const CUgraphNode first = Add(1), second = Add(2, first), third = Add(3);
  EXPECT_FAULT(cuGraphAddDependencies(graph_, &first, &second, nullptr, 1),
               CUDA_ERROR_INVALID_VALUE, "exists already");
  for (const CUgraphEdgeData& edge : {CUgraphEdgeData{.from_port = kProgrammatic.from_port},
                                      {.type = kProgrammatic.type},
                                      {.to_port = 1},
                                      {.reserved = {0, 1}}}) {
    EXPECT_FAULT(cuGraphAddDependencies(graph_, &second, &third, &edge, 1),
                 CUDA_ERROR_INVALID_VALUE, "edge");
  }
  ASSERT_CU(cuGraphAddDependencies(graph_, &second, &first, nullptr, 1));
  EXPECT_FAULT(cuGraphInstantiate(&instance_, graph_, 0), CUDA_ERROR_INVALID_VALUE, "cycle");
}

TEST_F(Graphs, AKernelBehindAProgrammaticEdgeMustWait) {
  if (Architecture() < 90) GTEST_SKIP() << "programmatic edges begin with sm_90";
  const CUgraphNode first = Add(1);
  const CUfunction hasty = std::exchange(function_, Load(kSource, "waits"));
  const CUgraphNode second = Add(2);
  ASSERT_CU(cuGraphAddDependencies(graph_, &first, &second, &kProgrammatic, 1));
  ASSERT_CU(Run());
  EXPECT_EQ(Number(), 12);
  function_ = hasty;
  ASSERT_CU(Update(second, 2));
  ASSERT_CU(cuGraphLaunch(instance_, nullptr));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED, "racing.*griddepcontrol.wait");
}

}  // namespace
}  // namespace crossfuse::cudasim
