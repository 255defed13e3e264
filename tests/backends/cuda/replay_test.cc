// What replay does on CUDA alone. simt_devices/replay_test.cc has the rest.
#include "simt_devices/replay.h"

#include <cuda.h>

#include "crossfuse/internal/planning.h"

namespace crossfuse::test {
namespace {

TEST_P(Replay, MakesPlainLaunchesInSomebodyElsesCapture) {
  const auto program = Make(Chain(12) + "output x12");
  Counting host(/*lends=*/true);
  const auto stream = static_cast<CUstream>(*host.stream);
  Trial warm(program->graph(), 1), captured(program->graph(), 2);
  for (int call = 0; call < 2; ++call) ASSERT_TRUE(warm.Run(*program, host).ok());
  ASSERT_TRUE(Gpu()->Synchronize(stream).ok());
  CUcontext context = nullptr;
  CUgraph graph = nullptr;
  CUgraphExec instance = nullptr;
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxPushCurrent(context), CUDA_SUCCESS);
  ASSERT_EQ(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  ASSERT_TRUE(captured.Run(*program, host).ok());
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  ASSERT_EQ(cuGraphInstantiate(&instance, graph, 0), CUDA_SUCCESS);
  ASSERT_EQ(cuGraphLaunch(instance, stream), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxPopCurrent(nullptr), CUDA_SUCCESS);
  ASSERT_TRUE(Gpu()->Synchronize(stream).ok());
  captured.Check();
}

TEST(ReplayedVariant, WaitsForTheKernelBeforeItTouchesMemory) {
  const Graph graph = Parse("x = input f32[64]\noutput neg(x)");
  const auto planned = PlanLaunches(graph, {InputsOf(graph)}).value();
  const std::string kernel = Serialize(planned[0].kernel);
  const Plugin& plugin = Gpu()->plugin();
  const std::string key = plugin.Select("sm_90", kernel, {}, planned[0].alignments).value();
  const auto ptx = [&](const std::string& variant) {  // The cubin holds it, for its line numbers.
    return plugin.Compile("sm_90", kernel, variant, false).value().artifact;
  };
  EXPECT_EQ(ptx(key).find("griddepcontrol"), std::string::npos);
  const std::string chained = ptx("chained; " + key);
  EXPECT_LT(chained.find("griddepcontrol.wait"), chained.find("ld.global"));
  EXPECT_EQ(chained.find("ld.global.nc"), std::string::npos);
}

}  // namespace
}  // namespace crossfuse::test
