// What the tests of replay share. The build defines GPU as the device's name.
#pragma once

#include "core/graphs.h"

namespace crossfuse::test {

inline Device* Gpu() { return FindDevice(GPU).value(); }

// Reductions along different axes, which no kernel can share. All results are small integers.
inline std::string Chain(int steps) {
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

}  // namespace crossfuse::test
