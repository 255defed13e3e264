// Graphs, as a user writes them, reach every schedule, and pass the judge with the sanitizers on.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/internal/planning.h"
#include "simt/schedule/key.h"

namespace crossfuse {
namespace {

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
      has["tiles"] |= std::is_same_v<Kind, simt::Tiles>;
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
      if constexpr (std::is_same_v<Kind, simt::Tiles>) {
        has["tiles with an unpacked weight"] |= s.direct;
        has["tiles in a cluster"] |= s.cluster;
      }
      if constexpr (std::is_same_v<Kind, simt::Sort>) {
        has["sort in a block"] |= s.merges == 0;
        has["sort with a merge"] |= s.merges > 0;
      }
      if constexpr (kInRegisters) has["rows and columns at once"] |= s.fuse_columns;
    };
    std::visit(note, schedule.sections[i]);
  }
  return has;
}

TEST(EverySchedule, IsReachedFromAGraphAndPassesTheSanitizers) {
  setenv("CROSSFUSE_SIMULATE_CUDA_SANITIZE", "1", 1);
  const absl::StatusOr<Device*> device = FindDevice("cuda:0");
  ASSERT_TRUE(device.ok()) << device.status();
  std::ostringstream text;
  text << std::ifstream(SCHEDULES_FILE).rdbuf();
  const auto cases = conformance::ParseCases(text.str(), "schedules");
  ASSERT_TRUE(cases.ok()) << cases.status();

  std::map<std::string, bool> reached;
  std::string keys;
  for (const conformance::Case& c : *cases) {
    const conformance::Verdict verdict = conformance::Judge(c, **device);
    ASSERT_EQ(verdict.outcome, conformance::Outcome::kPass) << c.name << ": " << verdict.message;
    const auto arguments = conformance::MakeArguments(c, c.rounds[0]).value();
    const std::vector<PlannedLaunch> launches =
        PlanLaunches(c.graph, arguments.View(), {}, &(*device)->plugin()).value();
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
