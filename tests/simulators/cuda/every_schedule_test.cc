// Graphs, as a user writes them, reach every schedule, and pass the judge with the sanitizers on.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/internal/planning.h"
#include "simt/schedule.h"

namespace crossfuse {
namespace {

using Kind = simt::SectionSchedule::Kind;

constexpr char kGraphs[] = R"(crossfuse 1
#! case softmax
#! for R/N in 64/16 16/1024 16/5003 8/18000 8/50257 1/600000
x = input f32[$R, $N]
e = exp(sub(x, broadcast(reduce(max, x, [1]), [$R, $N], [0])))
output div(e, broadcast(reduce(sum, e, [1]), [$R, $N], [0]))

#! case log_sum_exp
x = input f32[8, 70000]
output reduce(sum, exp(sub(x, broadcast(reduce(max, x, [1]), [8, 70000], [0]))), [1])

#! case sums
#! for SHAPE/DIM in 300,512/0 6,200,64/1 300000/0
x = input f32[$SHAPE]
output reduce(sum, x, [$DIM])

#! case both_ways
x = input f32[256, 512]
y = sub(x, broadcast(reduce(sum, x, [1]), [256, 512], [0]))
output y, reduce(sum, y, [0])

#! case transpose
a = input f16[128, 192]
b = input f16[192, 128]
output add(a, permute(b, [1, 0]))

#! case small_tensors
a = input f32[100]
b = input f32[7, 9]
output neg(a), neg(b)

#! case gather_and_scatter
x = input i32[50, 64]
i = input i64[200]
#! input i fill=choice:0:3:9:49
output scatter(x, gather(x, [i], [0]), [i], [0], combine=sum)
)";

// Says, for each schedule, whether this kernel has it.
std::map<std::string, bool> Features(const Kernel& kernel, const simt::Schedule& schedule) {
  std::map<std::string, bool> has = {{"several sections", kernel.sections.size() > 1}};
  for (size_t i = 0; i < schedule.sections.size(); ++i) {
    const simt::SectionSchedule& s = schedule.sections[i];
    const bool reduces = !kernel.sections[i].stages.empty();
    has["map"] |= s.kind == Kind::kMap && s.lanes > 1;
    has["transpose"] |= s.kind == Kind::kTranspose;
    has["several rows in a warp"] |= s.kind == Kind::kRegisters && s.rows.team < 32;
    has["row in registers"] |= s.kind == Kind::kRegisters && s.rows.team >= 32;
    has["row in shared memory"] |= s.kind == Kind::kShared && s.rows.team <= s.threads;
    has["row in a cluster"] |= s.rows.team > s.threads;
    has["streamed row"] |= s.kind == Kind::kStreamed;
    has["online softmax"] |= s.online_softmax;
    has["split row"] |= s.kind == Kind::kSplit;
    has["peeled row"] |= s.peel_site >= 0;
    has["outer reduction"] |= reduces && s.axis == 0 && kernel.sections[i].rank() == 2;
    has["middle reduction"] |= reduces && s.axis == 1 && kernel.sections[i].rank() == 3;
    has["rows and columns at once"] |= s.fuse_columns;
  }
  return has;
}

TEST(EverySchedule, IsReachedFromAGraphAndPassesTheSanitizers) {
  // With so few multiprocessors, small tensors are scheduled as large ones are.
  setenv("CROSSFUSE_SIMULATE_CUDA_SMS", "2", 1);
  setenv("CROSSFUSE_SIMULATE_CUDA_SANITIZE", "1", 1);
  const absl::StatusOr<Device*> device = FindDevice("cuda:0");
  ASSERT_TRUE(device.ok()) << device.status();
  const auto cases = conformance::ParseCases(kGraphs, "schedules");
  ASSERT_TRUE(cases.ok()) << cases.status();

  std::map<std::string, bool> reached;
  std::string keys;
  for (const conformance::Case& c : *cases) {
    const conformance::Verdict verdict = conformance::Judge(c, **device);
    ASSERT_EQ(verdict.outcome, conformance::Outcome::kPass) << c.name << ": " << verdict.message;
    const auto arguments = conformance::MakeArguments(c, c.rounds[0]).value();
    const std::vector<PlannedLaunch> launches = PlanLaunches(c.graph, arguments.View()).value();
    for (const PlannedLaunch& launch : launches) {
      const std::string key = (*device)
                                  ->plugin()
                                  .Select((*device)->target(), Serialize(launch.kernel),
                                          launch.symbols, launch.alignments)
                                  .value();
      absl::StrAppend(&keys, c.name, ": ", key, "\n");
      const simt::Schedule schedule = simt::ParseSchedule(key, launch.kernel).value();
      for (const auto& [name, has] : Features(launch.kernel, schedule)) reached[name] |= has;
    }
  }
  ASSERT_FALSE(reached.empty());
  EXPECT_THAT(reached, testing::Each(testing::Pair(testing::_, true))) << keys;
}

}  // namespace
}  // namespace crossfuse
