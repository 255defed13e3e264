// Consecutive long launches on the CPU, which its plugin replays on threads that stay together.
#include <atomic>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "core/graphs.h"

namespace crossfuse::test {
namespace {

// Products, attention over keys in parts, a small kernel, a long reduction and a sort.
constexpr absl::string_view kLayers = R"(x = input f32[1, 512]
    w = input f32[768, 512]
    k = input f32[3, 1100, 64]
    v = input f32[3, 1100, 64]
    u = input f32[700, 768]
    wide = input f32[700, 900]
    h = mul(contract(x, w, f32, summed=[[1], [1]]), 0.00001)
    s = contract(reshape(h, [3, 4, 64]), k, f32, summed=[[2], [2]], batch=[[0], [0]])
    y = contract(reshape(softmax_contract(s, v), [1, 768]), u, f32, summed=[[1], [1]])
    scaled = mul(wide, broadcast(reshape(y, [700, 1]), [700, 900]))
    order = argsort(ascending, wide, 1, 0, 900)
    output reduce(sum, scaled, [0, 1]), reduce(max, order, [0]))";

std::atomic<int> loops = 0;

// Lends threads as frameworks do: with the caller among them, without it, or none at all.
template <int kFirstOfCaller, int kCountOfCaller>
void LentLoop(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  ++loops;
  std::vector<std::jthread> threads;
  const auto is_callers = [](int64_t i) {
    return i >= kFirstOfCaller && i - kFirstOfCaller < kCountOfCaller;
  };
  for (int64_t i = 0; i < count; ++i) {
    if (!is_callers(i)) threads.emplace_back(body, i, i + 1, context);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (is_callers(i)) body(i, i + 1, context);
  }
}

void AllAtOnce(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  ++loops;
  body(0, count, context);
}

std::vector<std::vector<double>> Results(const Program& program,
                                         const std::vector<Tensor>& inputs) {
  std::vector<std::vector<double>> results;
  const std::vector<Tensor> outputs = program.Run({inputs}).value();
  for (const Tensor& output : outputs) results.push_back(Values(output));
  return results;
}

TEST(Stretch, GathersTheThreadsOnceAndGivesTheSameBitsHoweverTheyAreLent) {
  const absl::Cleanup restore = [] { SetThreadPool(nullptr, nullptr); };
  const auto program = OnCpu(Parse(kLayers));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  SetThreadPool([] { return 1; }, AllAtOnce);
  ExpectSameAsReference(*program, inputs);
  const auto serial = Results(*program, inputs);
  for (const auto count : {+[] { return 2; }, +[] { return 5; }}) {
    for (const auto loop :
         {LentLoop<0, 1>, LentLoop<1, 1>, LentLoop<0, 0>, LentLoop<0, 9>, AllAtOnce}) {
      SetThreadPool(count, loop);
      loops = 0;
      EXPECT_EQ(Results(*program, inputs), serial);
      EXPECT_EQ(loops, 2);  // The allocation of a result ends the first stretch.
    }
  }
}

TEST(Stretch, FollowsItsInputsToOtherAddressesAndAlignments) {
  const auto program = OnCpu(Parse(kLayers));
  std::vector<Tensor> inputs = InputsOf(program->graph());
  std::vector<Tensor> kept;
  for (int round = 0; round < 8; ++round) {
    Tensor& moved = inputs[round % inputs.size()];
    const Tensor room = kept.emplace_back(Filled(DType::kF32, {moved.numel() + 16}, {}, round));
    moved = {DType::kF32, moved.sizes, moved.strides, room.base, int64_t{4} * round};
    EXPECT_EQ(Results(*program, inputs), Results(*OnCpu(Parse(kLayers)), inputs));
  }
}

TEST(Stretch, EndsAtALaunchWhoseCheckFails) {
  const auto program = OnCpu(Parse(R"(x = input f32[1, 512]
      w = input f32[512, 512]
      i = input i64[512]
      total = input f32[1, 512]
      h = contract(x, w, f32, summed=[[1], [1]])
      picked = contract(gather(reshape(h, [512]), [i], [0]), w, f32, summed=[[0], [1]])
      update total = contract(reshape(picked, [1, 512]), w, f32, summed=[[1], [1]]))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  for (int round = 0; round < 3; ++round) {
    int64_t& index = static_cast<int64_t*>(inputs[2].data())[100];
    const std::vector<double> before = Values(inputs[3]);
    index = 512 + round;
    EXPECT_EQ(program->Run({inputs}).status().message(),
              absl::StrCat("gather: index ", index, " is out of range for size 512, at line 7"));
    EXPECT_EQ(Values(inputs[3]), before);
    index = round;
    ExpectSameAsReference(*program, inputs);
  }
}

}  // namespace
}  // namespace crossfuse::test
