// What a failed check reports, on the CPU and on a device that only has a fault flag.
#include <thread>

#include "core/graphs.h"
#include "core/staged_device.h"

namespace crossfuse::test {
namespace {

using testing::HasSubstr;

int64_t* Integers(const Tensor& tensor) { return static_cast<int64_t*>(tensor.data()); }

std::string Error(const Program& program, const std::vector<Tensor>& inputs, Host* host = nullptr) {
  const absl::Status status = program.Run({inputs}, host).status();
  EXPECT_TRUE(status.ok() || absl::IsOutOfRange(status)) << status;
  return std::string(status.message());
}

// One kernel, whose first section has three checks.
constexpr absl::string_view kSeveral = R"(symbol n
    i = input i64[n]
    j = input i64[n]
    k = input i64[3]
    table = input i64[10]
    other = input i64[7]
    picked = gather(table, [i], [0])
    more = gather(other, [j], [0])
    output div(more, picked)
    output gather(other, [k], [0]))";

TEST(Checks, TheOneThatFailedIsNamedWithItsValueAndSize) {
  const auto program = OnCpu(Parse(kSeveral));
  const std::vector<Tensor> inputs = InputsOf(program->graph(), {70});
  const auto with = [&](int input, int at, int64_t value) {
    const int64_t good = std::exchange(Integers(inputs[input])[at], value);
    std::string error = Error(*program, inputs);
    EXPECT_EQ(error, RunReference(program->graph(), {inputs}).status().message());
    Integers(inputs[input])[at] = good;
    return error;
  };
  EXPECT_EQ(with(0, 69, 12), "gather: index 12 is out of range for size 10, at line 8");
  EXPECT_EQ(with(1, 21, INT64_MIN),
            "gather: index -9223372036854775808 is out of range for size 7, at line 9");
  EXPECT_EQ(with(2, 1, 7), "gather: index 7 is out of range for size 7, at line 11");
  EXPECT_EQ(with(3, 2, 0), "div: integer division by zero, at line 10");
  // A bad index reads element 0, and the division by that is not the cause.
  Integers(inputs[3])[0] = 0;
  EXPECT_EQ(with(0, 5, -1), "gather: index -1 is out of range for size 10, at line 8");
  EXPECT_EQ(Error(*program, inputs), "");
}

TEST(Checks, TheFirstBadIndexIsNamedWhicheverThreadMeetsIt) {
  const auto program = OnCpu(Parse(kSeveral));
  const std::vector<Tensor> inputs = InputsOf(program->graph(), {1 << 19});
  for (int at = 1000; at < 1 << 19; at += 1000) Integers(inputs[0])[at] = at;
  EXPECT_THAT(Error(*program, inputs), HasSubstr("index 1000 is"));
}

TEST(Checks, AnIndexThatItsKernelOverwritesIsStillKnown) {
  const auto program = OnCpu(Parse(R"(i = input i64[40]
      next = input i64[5]
      update i = gather(next, [i], [0]))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  Integers(inputs[0])[17] = 99;
  EXPECT_EQ(Error(*program, inputs),
            "gather: index 99 is out of range for size 5, at line 4; inputs may have been updated");
}

TEST(Checks, AreFoundAgainAfterThePluginRewritesAVariance) {
  const auto program = OnCpu(Parse(R"(i = input i64[4, 50]
      j = input i64[4]
      table = input f32[9]
      spread = reduce(m2, gather(table, [i], [0]), [1])
      output add(spread, gather(table, [j], [0])))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  Integers(inputs[1])[3] = 9;
  EXPECT_EQ(Error(*program, inputs), "gather: index 9 is out of range for size 9, at line 6");
  Integers(inputs[0])[50] = 10;
  EXPECT_EQ(Error(*program, inputs), "gather: index 10 is out of range for size 9, at line 5");
}

TEST(Checks, ThreadsThatShareAProgramGetTheirOwnErrors) {
  const auto program = OnCpu(Parse(kSeveral));
  std::vector<std::jthread> threads;
  for (int index : {1, 20, 30}) {
    threads.emplace_back([&program, index] {
      const std::vector<Tensor> inputs = InputsOf(program->graph(), {70});
      Integers(inputs[0])[0] = index;
      const std::string want(RunReference(program->graph(), {inputs}).status().message());
      for (int call = 0; call < 200; ++call) ASSERT_EQ(Error(*program, inputs), want);
    });
  }
}

TEST(Labels, GiveTheOpTheLocationAndPerhapsTheWholeMessage) {
  const auto error = [](const Label& label) {
    Graph g;
    const Value i = g.Input(DType::kI64, {2}), table = g.Input(DType::kF32, {1});
    g.SetLabel(label);
    const Value picked = g.Gather(table, {i}, {0});
    g.SetLabel({"neg", "later.py:1"});
    g.Output(g.Pointwise(Op::kNeg, {picked}));
    const std::vector<Tensor> inputs = InputsOf(g);
    Integers(inputs[0])[0] = 3;
    return Error(*OnCpu(g), inputs);
  };
  EXPECT_EQ(error({}), "gather: index 3 is out of range for size 1");
  EXPECT_EQ(error({"embedding", "100%s\1.py:41"}),
            "embedding: index 3 is out of range for size 1, at 100%s .py:41");
  EXPECT_EQ(error({"bernoulli", "m.py:2", "p is above 1"}), "bernoulli: p is above 1, at m.py:2");
}

// Its memory is not the pool's, as a framework's is not.
struct Framework : Host {
  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    Tensor tensor = Tensor::Empty(dtype, sizes, strides).value();
    tensor.device = device;
    return tensor;
  }
  std::optional<xf_stream> Stream() override { return this; }
};

class OnlyAFlag : public testing::Test {
 protected:
  void SetUp() override { script.defers_faults = true; }

  std::unique_ptr<Program> Make(absl::string_view text) {
    return Program::Create(Parse(text), device.get()).value();
  }
  std::vector<Tensor> InputsFor(const Program& program) {
    std::vector<Tensor> inputs = InputsOf(program.graph(), {70});
    for (Tensor& input : inputs) input.device = device.get();
    return inputs;
  }

  StagedDevice device;
  Script& script = StagedDevice::script;
  Framework host;
};

TEST_F(OnlyAFlag, TheCallThatFailsNamesTheCandidatesOnABorrowedStreamToo) {
  const auto program = Make(kSeveral);
  const std::vector<Tensor> inputs = InputsFor(*program);
  Integers(inputs[3])[1] = 0;
  EXPECT_EQ(Error(*program, inputs, &host), "div: integer division by zero, at line 10");
  Integers(inputs[3])[1] = 1;
  Integers(inputs[2])[0] = 8;
  EXPECT_THAT(Error(*program, inputs),
              testing::AllOf(HasSubstr("gather: an index is out of range for size 10, at line 8"),
                             HasSubstr("; or "), HasSubstr("size 7, at line 11"),
                             testing::Not(HasSubstr("div"))));
}

TEST_F(OnlyAFlag, NothingWaitsForAKernelThatCannotFail) {
  const auto program = Make("x = input i64[9]\noutput div(x, 3), rem(x, -2)");
  EXPECT_EQ(Error(*program, InputsFor(*program), &host), "");
  EXPECT_EQ(script.waits, 0);
}

TEST_F(OnlyAFlag, AReplaysFaultIsReportedBeforeTheNextCallLaunches) {
  const auto guilty = Make(kSeveral), innocent = Make("x = input f32[9]\nupdate x = neg(x)");
  const std::vector<Tensor> inputs = InputsFor(*guilty), weights = InputsFor(*innocent);
  script.capturing = true;
  EXPECT_EQ(Error(*guilty, inputs, &host), "");
  EXPECT_EQ(script.waits, 0);
  script.capturing = false;

  script.flagged = "an index is out of range";
  script.launched.clear();
  EXPECT_THAT(Error(*innocent, weights, &host), HasSubstr("in an earlier replay"));
  EXPECT_EQ(script.launched, "");
  EXPECT_EQ(Error(*innocent, weights, &host), "");
}

TEST_F(OnlyAFlag, AReplaysFaultDoesNotEndACallHalfWay) {
  const auto guilty = Make(kSeveral), innocent = Make("x = input f32[9]\nupdate x = neg(x)");
  script.capturing = true;
  EXPECT_EQ(Error(*guilty, InputsFor(*guilty), &host), "");
  script.capturing = false;

  struct Interrupted : Framework {
    void OnLaunch(const LaunchInfo&) override { StagedDevice::script.flagged = "a bad index"; }
  } interrupted;
  EXPECT_EQ(Error(*innocent, InputsFor(*innocent), &interrupted), "");
  EXPECT_THAT(device.get()->Synchronize().message(),
              HasSubstr("a bad index, in an earlier replay"));
}

}  // namespace
}  // namespace crossfuse::test
