// Replay on the simulated GPU: a run that replays cannot be told from one that does not.
#include <cuda.h>

#include <cstdlib>
#include <thread>

#include "core/graphs.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse::test {
namespace {

Device* Gpu() { return FindDevice("cuda:0").value(); }

// Reductions along different axes, which no kernel can share. All results are small integers.
std::string Chain(int steps) {
  std::string text = "x0 = input f32[8, 8]\nshift = scalar f32\n";
  for (int i = 0; i < steps; ++i) {
    absl::StrAppend(&text, "x", i + 1, " = sub(add(broadcast(reduce(max, x", i, ", [", i % 2,
                    "]), [8, 8], [", 1 - i % 2, "]), broadcast(shift, [8, 8], [])), x", i, ")\n");
  }
  return text;
}

struct Counting : Host {
  explicit Counting(bool lends = false) {
    if (!lends) return;
    const auto* streams = static_cast<const xf_streams_extension*>(
        Gpu()->plugin().table().extension(XF_EXTENSION_STREAMS, 1));
    EXPECT_EQ(streams->stream_create(Gpu()->handle(), &stream.emplace(), nullptr), XF_OK);
  }
  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    ++allocations;
    return Host::Allocate(dtype, sizes, strides, device);
  }
  std::optional<xf_stream> Stream() override { return stream; }
  void OnLaunch(const LaunchInfo& launch) override { ++launches, kernels += launch.device_kernels; }
  void Reset() { allocations = launches = kernels = 0; }

  std::optional<xf_stream> stream;
  int allocations = 0, launches = 0, kernels = 0;
};

// One call's arguments, and what the reference makes of them.
struct Trial {
  Trial(const Graph& graph, int seed, std::vector<Tensor> given = {})
      : scalars{Literal::FromInt(DType::kF32, seed % 3)} {
    if (given.empty()) given = {Filled(DType::kF32, {8, 8}, {}, seed)};
    for (const Tensor& input : given) inputs.push_back(input.CopyTo(Gpu()).value());
    want = RunReference(graph, {given, scalars});
  }
  absl::Status Run(const Program& program, Host& host) {
    got = program.Run({inputs, scalars}, &host);
    return got.status();
  }
  void Check() const {
    ASSERT_TRUE(got.ok()) << got.status();
    for (size_t i = 0; i < want->size(); ++i) {
      EXPECT_EQ(Values((*got)[i].CopyTo(nullptr).value()), Values((*want)[i])) << "output " << i;
    }
  }

  std::vector<Tensor> inputs;
  std::vector<Literal> scalars;
  absl::StatusOr<std::vector<Tensor>> want, got;
};

// The parameter says whether stretches are graphs, or else lists of launches.
class Replay : public testing::TestWithParam<bool> {
 protected:
  std::unique_ptr<Program> Make(const std::string& text, bool autotune = false) {
    return Program::Create(Parse(text), Gpu(), {.autotune = autotune, .replay = GetParam()})
        .value();
  }
  void ExpectReplayed(const Counting& host) {
    EXPECT_GE(host.kernels, 4);
    EXPECT_EQ(host.launches == 1, GetParam());
  }
};
INSTANTIATE_TEST_SUITE_P(AsGraphs, Replay, testing::Bool());

TEST_P(Replay, OfTwoHundredKernelsIsOneLaunchAndOneAllocationBesidesTheOutput) {
  const auto program = Make(Chain(398) + "output x398");
  Counting host;
  for (int call = 0; call < 3; ++call) {
    Trial trial(program->graph(), call);
    host.Reset();
    ASSERT_TRUE(trial.Run(*program, host).ok());
    trial.Check();
  }
  EXPECT_GE(host.kernels, 200);
  ExpectReplayed(host);
  EXPECT_EQ(host.allocations, 2);
}

// The simulator runs nothing until the end, so each launch must keep the arguments that it had.
TEST_P(Replay, GivesFreshOutputsForOtherInputsAndScalarsOnMoreStreamsThanRecordings) {
  const auto program = Make(Chain(12) + "output x3, x8, x12");
  std::vector<Counting> hosts;
  for (int i = 0; i < 6; ++i) hosts.emplace_back(/*lends=*/true);
  std::vector<Trial> trials;
  for (int call = 0; call < 24; ++call) trials.emplace_back(program->graph(), call);
  for (int call = 0; call < 24; ++call) {
    Counting& host = hosts[call < 9 ? 0 : call % 6];
    host.Reset();
    ASSERT_TRUE(trials[call].Run(*program, host).ok());
    if (call > 0) ExpectReplayed(host);
  }
  for (Counting& host : hosts) ASSERT_TRUE(Gpu()->Synchronize(*host.stream).ok());
  for (const Trial& trial : trials) trial.Check();
}

TEST_P(Replay, UpdatesAnInputOnceInEachRun) {
  const auto program = Make(Chain(12) + "total = input f32[8, 8]\nupdate total = add(total, x12)");
  std::vector<Tensor> mirror = InputsOf(program->graph());
  const std::vector<Tensor> inputs = {*mirror[0].CopyTo(Gpu()), *mirror[1].CopyTo(Gpu())};
  const std::vector<Literal> scalars = {Literal::FromInt(DType::kF32, 1)};
  Counting host;
  for (int call = 0; call < 4; ++call) {
    host.Reset();
    ASSERT_TRUE(program->Run({inputs, scalars}, &host).ok());
    ASSERT_TRUE(RunReference(program->graph(), {mirror, scalars}).ok());
  }
  ExpectReplayed(host);
  EXPECT_EQ(Values(*inputs[1].CopyTo(nullptr)), Values(mirror[1]));
}

TEST_P(Replay, LeavesAnInputWithAnotherAlignmentToPlainLaunches) {
  const auto program = Make(Chain(12) + "output x12");
  Counting host;
  for (int offset : {0, 0, 4, 0}) {
    Trial trial(program->graph(), offset);
    const Tensor aligned = trial.inputs[0];
    Tensor& moved = trial.inputs[0] = Tensor::Empty(DType::kF32, {9, 8}, {}, Gpu()).value();
    moved.sizes = aligned.sizes;
    moved.offset = offset;
    ASSERT_TRUE(Gpu()->Copy(XF_COPY_ON_DEVICE, {moved.base, offset}, {aligned.base, 0}, 256).ok());
    host.Reset();
    ASSERT_TRUE(trial.Run(*program, host).ok());
    trial.Check();
    if (offset != 0) EXPECT_GT(host.launches, 1);
  }
  ExpectReplayed(host);
}

TEST_P(Replay, ServesSeveralThreads) {
  const auto program = Make(Chain(12) + "output x12");
  std::vector<std::jthread> threads;
  for (int seed : {0, 10, 20}) {
    threads.emplace_back([&program, seed] {
      Counting host;
      for (int call = 0; call < 8; ++call) {
        Trial trial(program->graph(), seed + call);
        ASSERT_TRUE(trial.Run(*program, host).ok());
        trial.Check();
      }
    });
  }
}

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

const std::string kLookup = Chain(12) + "i = input i64[3]\noutput gather(x12, [i], [0])";

Trial LookUp(int64_t index) {
  const Tensor indices = Filled(DType::kI64, {3});
  static_cast<int64_t*>(indices.data())[1] = index;
  return Trial(Parse(kLookup), 1, {Filled(DType::kF32, {8, 8}), indices});
}

TEST_P(Replay, ThatIsWaitedForReportsItsOwnBadIndex) {
  const auto program = Make(kLookup);
  Counting host;
  for (int64_t index : {1, 2, 8, 3, -5, 7}) {
    Trial trial = LookUp(index);
    host.Reset();
    EXPECT_EQ(trial.Run(*program, host), trial.want.status());
    if (trial.want.ok()) trial.Check();
    if (index != 1) ExpectReplayed(host);
  }
}

TEST_P(Replay, OnABorrowedStreamStopsTheDeviceAtABadIndex) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto fail = [&] {
    const auto program = Make(kLookup);
    Counting host(/*lends=*/true);
    Trial good = LookUp(1), bad = LookUp(99);
    bool right = good.Run(*program, host).ok() && good.Run(*program, host).ok();
    right &= Gpu()->Synchronize(*host.stream).ok() && bad.Run(*program, host).ok();
    std::_Exit(right && absl::IsOutOfRange(Gpu()->Synchronize(*host.stream)) ? 0 : 1);
  };
  EXPECT_EXIT(fail(), testing::ExitedWithCode(0), "index 99 is out of range for size 8");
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
