// An artifact describes its own launch. This program links the CPU's runtime without its scheduler.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <functional>

#include "backends/cpu/harness.h"
#include "runtime/launch_table.h"

namespace crossfuse::cpu_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
namespace table = cpu::table;

class ArtifactTest : public testing::Test {
 protected:
  ArtifactTest() {
    b.Write(b.Reduce(Stage::Kind::kRow, Combiner::kSum, {b.Load(DType::kF32, b.Dense({0, 1}))}),
            b.axis(0), Store::Scope::kRow);
    artifact = Artifact(b.kernel, "along order=0,1 lanes=8 tail=8 split").value();
  }

  cpu::LaunchTable Table() const {
    const size_t start = artifact.find("XFLT") - 8;  // After the size and the root's offset.
    std::vector<uint64_t> aligned(artifact.size() / 8);
    std::memcpy(aligned.data(), &artifact[start], artifact.size() - start);
    return cpu::ReadLaunchTable(aligned.data(), b.kernel).value();
  }

  absl::Status ReadChanged(const std::function<void(cpu::LaunchTable&)>& change) const {
    cpu::LaunchTable changed = Table();
    change(changed);
    flatbuffers::FlatBufferBuilder out;
    table::FinishSizePrefixedLaunchTableBuffer(out, table::LaunchTable::Pack(out, &changed));
    return cpu::ReadLaunchTable(out.GetBufferPointer(), b.kernel).status();
  }

  Builder b{{1, 1}, 1, /*symbolic=*/true};
  std::string artifact;
};

TEST_F(ArtifactTest, IsAnObjectFileThatLoadsWithoutItsKey) {
  EXPECT_THAT(artifact, testing::StartsWith("\177ELF"));
  EXPECT_EQ(LoadArtifact(b.kernel, "a key of another scheduler", artifact), absl::OkStatus());
}

TEST_F(ArtifactTest, TilesAGridOfAnySize) {
  const cpu::LaunchTable table = Table();
  const table::RoutineT& routine = *table.routines.at(0);
  const cpu::Tiling few = cpu::TileGrid(table, routine, *routine.phases.at(0), {2, 1 << 22});
  EXPECT_THAT(few.tile, ElementsAre(1, 1 << 17));
  EXPECT_EQ(few.tiles, 64);
  EXPECT_THAT(few.array_bytes, ElementsAre(64 * sizeof(double)));
  EXPECT_EQ(cpu::TileGrid(table, routine, *routine.phases[0], {0, 9}).tiles, 0);
  EXPECT_EQ(cpu::TileGrid(table, routine, *routine.phases[0], {9, 0}).tiles, 1);
}

TEST_F(ArtifactTest, LoadSaysWhatIsWrong) {
  const auto load = [&](const std::string& bytes) {
    return LoadArtifact(b.kernel, "", bytes).ToString();
  };
  const auto with = [&](const std::string& from, const std::string& to) {
    return std::string(artifact).replace(artifact.find(from), to.size(), to);
  };
  EXPECT_THAT(load("no object"), HasSubstr("cannot link"));
  EXPECT_THAT(load(with("XFLT", "XXXX")), HasSubstr("malformed"));
  EXPECT_THAT(load(with(":+", ":+?")), HasSubstr("not among this machine's features"));
  b.section().stages[0].combiner = Combiner::kMax;
  EXPECT_THAT(load(artifact), HasSubstr("another kernel"));
}

TEST_F(ArtifactTest, ReadingChecksTheVersionAndEveryNumber) {
  using Table = cpu::LaunchTable;
  EXPECT_EQ(ReadChanged([](Table&) {}), absl::OkStatus());
  EXPECT_TRUE(absl::IsUnimplemented(ReadChanged([](Table& t) { ++t.version; })));
  const std::function<void(Table&)> changes[] = {
      [](Table& t) { t.calls.clear(); },
      [](Table& t) { t.exprs.clear(); },
      [](Table& t) { t.calls[0]->routine = 1; },
      [](Table& t) { t.calls[0]->buffers[0] = 2; },
      [](Table& t) { t.routines[0]->order = {1, 1}; },
      [](Table& t) { t.routines[0]->parallel = 3; },
      [](Table& t) { t.routines[0]->axes[0] = {0, 0}; },
      [](Table& t) { t.routines[0]->axes[0] = {999, 1}; },
      [](Table& t) { t.routines[0]->phases[0]->cost = 999; },
      [](Table& t) { t.routines[0]->phases[0]->steps[0] = {2, 0}; },
      [](Table& t) { t.routines[0]->arrays[0]->factors[0] = 999; }};
  for (const auto& change : changes) {
    EXPECT_TRUE(absl::IsInvalidArgument(ReadChanged(change))) << &change - changes;
  }
}

}  // namespace
}  // namespace crossfuse::cpu_test
