// The Ascend plugin where conformance does not reach: inside a framework, and on bad input.
#include <gmock/gmock.h>

#include <cstdlib>
#include <thread>

#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"
#include "crossfuse/text.h"
#include "simulators/ascend/entry_points.h"

namespace crossfuse::ascend::acl {
namespace {

using testing::HasSubstr;

constexpr char kDivide[] = "crossfuse 1\nx = input i32[]\noutput div(12, x)";
constexpr char kCount[] = "crossfuse 1\noutput cast(iota([8], 0), i32)";

class Framework : public Host {
 public:
  // As a framework's, this memory is not the pool's to keep track of.
  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override {
    Tensor tensor = memory.emplace_back(Tensor::Empty(dtype, sizes, strides, device).value());
    tensor.owner.reset();
    return tensor;
  }
  std::optional<xf_stream> Stream() override { return stream; }
  Handle stream = nullptr;
  std::vector<Tensor> memory;
};

uint64_t BytesStored() {
  uint64_t counts[3];
  aclsimGetTraffic(counts);
  return counts[1];
}

TEST(AscendPlugin, BorrowsAStreamAndLeavesTheContextAlone) {
  Device* device = FindDevice("ascend:1").value();
  Framework framework;
  Handle own = nullptr, after = nullptr;
  ASSERT_EQ(aclrtSetDevice(1), 0);
  ASSERT_EQ(aclrtCreateStream(&framework.stream), 0);
  ASSERT_EQ(aclrtSetDevice(0), 0);
  ASSERT_EQ(aclrtGetCurrentContext(&own), 0);

  const auto program = Program::Create(ParseGraph(kDivide).value(), device).value();
  std::vector<Tensor> kept;
  const auto divide = [&](int32_t x) {
    const Tensor host = Tensor::Empty(DType::kI32, {}).value();
    *static_cast<int32_t*>(host.data()) = x;
    kept.push_back(host.CopyTo(device).value());
    auto outputs = program->Run({.inputs = {&kept.back(), 1}}, &framework);
    if (outputs.ok()) kept.push_back(outputs->front());
    return outputs.status();
  };
  const auto harmless = Program::Create(ParseGraph(kCount).value(), device).value();
  const uint64_t before = BytesStored();
  EXPECT_TRUE(harmless->Run({}, &framework).ok());
  EXPECT_EQ(BytesStored(), before) << "the launch waited";
  EXPECT_THAT(divide(0).ToString(), HasSubstr("div: integer division by zero"));
  EXPECT_TRUE(divide(4).ok());
  EXPECT_TRUE(device->Synchronize(framework.stream).ok());
  EXPECT_EQ(*static_cast<int32_t*>(kept.back().CopyTo(nullptr).value().data()), 3);
  ASSERT_EQ(aclrtGetCurrentContext(&after), 0);
  EXPECT_EQ(after, own);
}

TEST(AscendPlugin, ServesOnlyChipsOfItsArchitecture) {
  const auto target_of = [](const char* chip) {
    setenv("CROSSFUSE_SIMULATE_ASCEND_CHIP", chip, 1);
    const auto device = Device::Open(*FindPlugin("ascend").value(), 0);
    unsetenv("CROSSFUSE_SIMULATE_ASCEND_CHIP");
    return device.ok() ? (*device)->target() : device.status().ToString();
  };
  for (const char* chip : {"Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9382"}) {
    EXPECT_EQ(target_of(chip), "dav-2201,cores=48,buffer=196608") << chip;
  }
  for (const char* chip : {"Ascend910B", "Ascend910ProB", "Ascend310P3"}) {
    EXPECT_THAT(target_of(chip), HasSubstr("is for the 910B and 910C")) << chip;
  }
}

TEST(AscendPlugin, RefusesSaturatingArithmetic) {
  Device* device = FindDevice("ascend:0").value();
  const Tensor x = Tensor::Empty(DType::kF32, {8}).value().CopyTo(device).value();
  const auto create = [&](const char* op) {
    const std::string text = absl::StrCat("crossfuse 1\nx = input f32[8]\noutput ", op, "(x)");
    return Program::Create(ParseGraph(text).value(), device).value();
  };
  const auto warm = create("neg"), cold = create("abs");
  const auto run = [&](const auto& program) { return program->Run({.inputs = {&x, 1}}).status(); };
  ASSERT_EQ(run(warm), absl::OkStatus());
  ASSERT_EQ(aclrtSetDeviceSatMode(OverflowMode::kSaturate), 0);
  EXPECT_THAT(run(warm).ToString(), HasSubstr("saturation mode"));
  EXPECT_TRUE(absl::IsUnimplemented(run(cold)));
  ASSERT_EQ(aclrtSetDeviceSatMode(OverflowMode::kInfinity), 0);
  EXPECT_EQ(run(warm), absl::OkStatus());
}

TEST(AscendPlugin, CompilesForSeveralThreads) {
  const Plugin& plugin = *FindPlugin("ascend").value();
  const Tensor x = Tensor::Empty(DType::kI32, {}).value();
  const PlannedLaunch launch =
      PlanLaunches(ParseGraph(kDivide).value(), {.inputs = {&x, 1}}).value().front();
  const std::string kernel = Serialize(launch.kernel);
  const std::string key =
      plugin.Select("dav-2201", kernel, launch.symbols, launch.alignments).value();
  for (std::jthread threads[3]; std::jthread & thread : threads) {
    thread = std::jthread([&] {
      EXPECT_EQ(plugin.Compile("dav-2201", kernel, key, false).status(), absl::OkStatus());
    });
  }
}

TEST(AscendPlugin, RefusesWhatItCannotSchedule) {
  const Plugin& plugin = *FindPlugin("ascend").value();
  const Graph graph =
      ParseGraph("crossfuse 1\nx = input f32[9, 40]\noutput reduce(sum, exp(x), [1])").value();
  const Tensor x = Tensor::Empty(DType::kF32, {9, 40}).value();
  const PlannedLaunch launch = PlanLaunches(graph, {.inputs = {&x, 1}}).value().front();
  const std::string kernel = Serialize(launch.kernel);
  const auto select = [&](const char* target) {
    return plugin.Select(target, kernel, launch.symbols, launch.alignments);
  };
  EXPECT_THAT(select("dav-3510").status().ToString(), HasSubstr("is not an Ascend target"));
  EXPECT_TRUE(absl::IsUnimplemented(select("dav-2201,buffer=8448").status()));

  const std::string key = select("dav-2201").value();
  EXPECT_EQ(key, "rows; tile lane=1 line=0 lanes=40 lines=9 covered=3");
  for (const std::string& bad :
       {std::string(), key + " more=1", key + "; rows", std::string("rows none"),
        "rows parts=49" + key.substr(4), std::string(key).replace(key.find("40"), 2, "41")}) {
    EXPECT_THAT(plugin.Compile("dav-2201", kernel, bad, false).status().ToString(),
                HasSubstr("is not a variant"));
  }
}

}  // namespace
}  // namespace crossfuse::ascend::acl
