// The runtime alone, on plans that are written by hand.
#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "crossfuse/internal/section_builder.h"
#include "runtime/executor.h"
#include "runtime/thread_pool.h"

#if __has_include("crossfuse/graph.h")
#error "The runtime can see the graph."
#endif

namespace crossfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Sums the rows of an f32[s0, 3].
Plan RowSums() {
  const Expr rows = Expr::Symbol(0, 2);
  Section section{.extents = {rows, 3}, .parallel = 1};
  SectionBuilder body(section);
  const int32_t element = body.Load(0, DType::kF32, section.axis(0) * 3 + section.axis(1));
  section.stores = {
      {Store::Scope::kRow, 1, section.axis(0), body.Reduce(Combiner::kSum, {element})}};
  const Kernel kernel{
      .symbols = {rows}, .buffers = {{}, {DType::kF32, Access::kWrite}}, .sections = {section}};
  return {.symbols = 1,
          .inputs = 1,
          .updated = {false},
          .slots = {{{DType::kF32, {rows, 3}, {3, 1}}, true}, {{DType::kF32, {rows}, {1}}, true}},
          .launches = {{"sum", GeneratedKernel{kernel, Serialize(kernel), {rows}}, {0, 1}}},
          .steps = {step::Allocate{1}, step::Launch{0}},
          .outputs = {1}};
}

absl::StatusOr<std::vector<float>> RunPlan(const Plan& plan, int64_t rows, Sizes strides = {}) {
  const Tensor x = Tensor::Empty(DType::kF32, {rows, 3}, std::move(strides)).value();
  std::iota(static_cast<float*>(x.data()), static_cast<float*>(x.data()) + x.numel(), 0.0f);
  const auto bound = BoundPlan::Bind(std::make_shared<Plan>(plan), {rows}, {x});
  if (!bound.ok()) return bound.status();
  if (absl::Status status = (*bound)->Load(*FindDevice("cpu:0").value()); !status.ok())
    return status;
  Host host;
  const Tensor sums = Execute(**bound, {x}, {}, host).value()[0];
  return std::vector(static_cast<float*>(sums.data()), static_cast<float*>(sums.data()) + rows);
}

TEST(Runtime, RunsAPlanAtAnySize) {
  ASSERT_EQ(Verify(RowSums()), absl::OkStatus());
  EXPECT_THAT(RunPlan(RowSums(), 2).value(), ElementsAre(3, 12));
  EXPECT_THAT(RunPlan(RowSums(), 3).value(), ElementsAre(3, 12, 21));
}

TEST(Runtime, LaunchesWhateverTheReportsSay) {
  Plan plan = RowSums();
  plan.launches[0].bytes_written = 0;
  EXPECT_THAT(RunPlan(plan, 2).value(), ElementsAre(3, 12));
}

TEST(Runtime, RefusesAnInputOfAnotherLayout) {
  EXPECT_THAT(RunPlan(RowSums(), 2, {1, 2}).status().message(),
              HasSubstr("input 0 must be f32 with sizes [2, 3] and strides [3, 1]"));
}

TEST(Runtime, GivesAPluginNoKernelOfALaterVersion) {
  Plan plan = RowSums();
  Kernel& kernel = std::get<GeneratedKernel>(plan.launches[0].work).description;
  kernel.sections[0].stages[0].combiner = static_cast<Combiner>(200);
  const absl::Status status = RunPlan(plan, 2).status();
  EXPECT_TRUE(absl::IsUnimplemented(status));
  EXPECT_THAT(status.message(), HasSubstr("cpu:0 reads version 3 of the kernel format"));
}

TEST(Plan, Prints) {
  EXPECT_EQ(ToString(RowSums()), R"(  t0: f32[s0, 3] strides [3, 1] input
  t1: f32[s0] strides [1]
  allocate t1
  launch sum reads t0 writes t1
  return t1
)");
}

TEST(Plan, VerifierNamesTheFault) {
  const auto complaint = [](auto damage) {
    Plan plan = RowSums();
    damage(plan);
    return std::string(Verify(plan).message());
  };
  EXPECT_THAT(complaint([](Plan& p) { p.steps.erase(p.steps.begin()); }),
              HasSubstr("step 0: t1 has no memory"));
  EXPECT_THAT(complaint([](Plan& p) { p.steps.push_back(step::Free{1}); }),
              HasSubstr("t1 has no memory"));
  EXPECT_THAT(complaint([](Plan& p) { p.steps.push_back(step::Allocate{1}); }),
              HasSubstr("memory twice"));
  EXPECT_THAT(complaint([](Plan& p) { p.steps.push_back(step::Call{0}); }),
              HasSubstr("there is no call 0"));
  EXPECT_THAT(complaint([](Plan& p) { p.launches[0].buffers = {0, 7}; }),
              HasSubstr("there is no slot 7"));
  EXPECT_THAT(complaint([](Plan& p) { p.launches[0].buffers = {1, 0}; }),
              HasSubstr("not an updated input"));
  EXPECT_THAT(complaint([](Plan& p) { p.slots[1].layout.dtype = DType::kI8; }),
              HasSubstr("t1 is not f32"));
  EXPECT_THAT(complaint([](Plan& p) { p.offloaded = true; }), HasSubstr("t0 is in host memory"));
  EXPECT_THAT(complaint([](Plan& p) { p.symbols = 0; }), HasSubstr("s0 is not one of its symbols"));
}

// The first task does not end until nearly all others have, which takes a second thread that works
// on the first thread's share.
TEST(ThreadPool, TakesOverTheShareOfAThreadThatIsHeldUp) {
  if (AvailableCores() < 2) GTEST_SKIP() << "it needs two cores";
  static constexpr int64_t kTasks = 64;
  std::atomic<int64_t> done = 0;
  ParallelFor(
      kTasks,
      [](int64_t begin, int64_t end, void* context) {
        auto& ended = *static_cast<std::atomic<int64_t>*>(context);
        while (begin == 0 && ended < kTasks * 3 / 4) std::this_thread::yield();
        ended += end - begin;
      },
      &done);
  EXPECT_EQ(done, kTasks);
}

TEST(ThreadPool, RunsEachTaskOnceWhenLoopsComeFastAndFromTwoCallers) {
  const auto caller = [] {
    for (int round = 0; round < 20000; ++round) {
      std::vector<int> hits(round % 37 + 1);
      ParallelFor(
          std::ssize(hits),
          [](int64_t begin, int64_t end, void* context) {
            for (int64_t i = begin; i < end; ++i) ++static_cast<int*>(context)[i];
          },
          hits.data());
      ASSERT_EQ(std::ranges::count(hits, 1), std::ssize(hits));
    }
  };
  const std::jthread other(caller);
  caller();
}

}  // namespace
}  // namespace crossfuse
