// Graphs, as a user writes them, reach every schedule, and pass the judge with the sanitizers on.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/internal/planning.h"
#include "simt/schedule/key.h"

namespace crossfuse {
namespace {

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

#! case odd_rows
x = input f32[5, 1031]
b = input f32[1031]
output add(x, broadcast(b, [5, 1031], [1]))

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
    const int rank = kernel.sections[i].rank();
    const auto note = [&]<typename Kind>(const Kind& s) {
      constexpr bool kInRegisters = std::is_same_v<Kind, simt::Registers>;
      has["map"] |= std::is_same_v<Kind, simt::Map> && s.lanes > 1;
      has["peeled map"] |= std::is_same_v<Kind, simt::PeeledMap>;
      has["transpose"] |= std::is_same_v<Kind, simt::Transpose>;
      has["streamed row"] |= std::is_same_v<Kind, simt::Streamed>;
      has["split row"] |= std::is_same_v<Kind, simt::Split>;
      if constexpr (std::is_base_of_v<simt::Rows, Kind>) {
        has["several rows in a warp"] |= kInRegisters && s.rows.team < 32;
        has["row in registers"] |= kInRegisters && s.rows.team >= 32;
        has["row in shared memory"] |=
            std::is_same_v<Kind, simt::Shared> && s.rows.team <= s.threads;
        has["row in a cluster"] |= s.rows.team > s.threads;
        has["online softmax"] |= s.online_softmax;
        has["peeled row"] |= s.peeled();
        has["outer reduction"] |= s.axis == 0 && rank == 2;
        has["middle reduction"] |= s.axis == 1 && rank == 3;
      }
      if constexpr (kInRegisters) has["rows and columns at once"] |= s.fuse_columns;
    };
    std::visit(note, schedule.sections[i]);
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
