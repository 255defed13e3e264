// Replay on a simulated GPU: a run that replays cannot be told from one that does not.
#include "simt_devices/replay.h"

#include <cstdlib>
#include <thread>

namespace crossfuse::test {
namespace {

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

// ROCm keeps the arguments of every update until the graph's end.
TEST_P(Replay, GoesOnThroughManyUpdates) {
  const auto program = Make(Chain(8) + "output x8");
  Counting host;
  Trial trial(program->graph(), 0);
  for (int call = 0; call < 300; ++call) {
    trial.scalars = {Literal::FromInt(DType::kF32, (call + 1) % 10)};
    host.Reset();
    ASSERT_TRUE(trial.Run(*program, host).ok()) << trial.got.status();
  }
  trial.Check();
  ExpectReplayed(host);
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

}  // namespace
}  // namespace crossfuse::test
