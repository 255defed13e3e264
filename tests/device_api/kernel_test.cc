#include "crossfuse/device_api/kernel.h"

#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/analysis.h"

namespace crossfuse {
namespace {

using testing::HasSubstr;
using Kind = Instr::Kind;

// Subtracts each row's maximum, and also stores the maximum.
Kernel Centre() {
  const Expr rows = Expr::Symbol(0, 2);
  Section section{.extents = {rows, 512}, .parallel = 1};
  const Expr at = section.axis(0) * 512 + section.axis(1);
  section.body = {{.kind = Kind::kLoad, .index = at},
                  {.kind = Kind::kResult},
                  {.kind = Kind::kOp, .op = Op::kSub, .operands = {0, 1}}};
  section.stages = {{.combiner = Combiner::kMax, .operands = {0}}};
  section.stores = {{.buffer = 1, .index = at, .value = 2},
                    {Store::Scope::kRow, 2, section.axis(0), 1}};
  const Buffer written{DType::kF32, Access::kWrite};
  return {.symbols = {rows}, .buffers = {{}, written, written}, .sections = {section}};
}

std::string Complaint(const Kernel& kernel) { return std::string(Verify(kernel).message()); }

TEST(Kernel, SurvivesSerialization) {
  const std::string bytes = Serialize(Centre());
  const absl::StatusOr<Kernel> read = Deserialize(bytes);
  ASSERT_TRUE(read.ok()) << read.status();
  EXPECT_EQ(ToString(*read), ToString(Centre()));
  EXPECT_EQ(Serialize(*read), bytes);
  EXPECT_THAT(ToString(*read), HasSubstr("v0: f32 = load b0[i0*512 + i1]"));
}

TEST(Kernel, DamagedBytesAreRefusedOrValid) {
  const std::string bytes = Serialize(Centre());
  EXPECT_FALSE(Deserialize("").ok());
  EXPECT_FALSE(Deserialize(bytes.substr(0, bytes.size() / 2)).ok());
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    std::string damaged = bytes;
    damaged[random() % damaged.size()] = static_cast<char>(random());
    if (const auto read = Deserialize(damaged); read.ok()) {
      ASSERT_TRUE(Deserialize(Serialize(*read)).ok()) << ToString(*read);
    }
  }
}

TEST(Kernel, VerifierNamesTheFault) {
  Kernel kernel = Centre();
  kernel.sections[0].stores[1].value = 2;
  EXPECT_THAT(Complaint(kernel), HasSubstr("store 1: it varies along an axis outside its scope"));
  kernel = Centre();
  kernel.sections[0].body[2].operands[1] = 2;
  EXPECT_THAT(Complaint(kernel), HasSubstr("v2: v2 is not defined before it"));
  kernel = Centre();
  kernel.sections[0].body[0].index = Expr::Symbol(1);
  EXPECT_THAT(Complaint(kernel), HasSubstr("s1 is not declared"));
  kernel = Centre();
  kernel.buffers[1].access = Access::kRead;
  EXPECT_THAT(Complaint(kernel), HasSubstr("no writable buffer 1"));
}

TEST(Kernel, NeedsTheLowestVersionThatHasAllOfIt) {
  Kernel kernel = Centre();
  for (const OpInfo& info : AllOps()) {
    kernel.sections[0].body[2].op = info.op;
    EXPECT_LE(RequiredVersion(kernel), kKernelFormatVersion) << info.name << " is in no version";
  }
  EXPECT_EQ(RequiredVersion(Centre()), 1);
  kernel = Centre();
  kernel.sections[0].stages[0].combiner = static_cast<Combiner>(AllCombiners().size() + 1);
  EXPECT_EQ(RequiredVersion(kernel), kKernelFormatVersion + 1);
  EXPECT_TRUE(absl::IsUnimplemented(Verify(kernel)));
  EXPECT_THAT(Deserialize(Serialize(kernel)).status().message(),
              HasSubstr(absl::StrCat("has version ", kKernelFormatVersion + 1)));
}

TEST(Analysis, CountsPassesAndAxes) {
  const Section section = Centre().sections[0];
  const std::vector<Dependence> all = AnalyzeDependence(section);
  EXPECT_EQ(all[0].sweep, 0);
  EXPECT_EQ(all[1].axes, section.parallel_axes());
  EXPECT_EQ(all[2].sweep, 1);
  EXPECT_THAT(Slice(section, {2}, [](int32_t id) { return id == 1; }), testing::ElementsAre(0, 2));
}

TEST(Analysis, ClassifiesAccesses) {
  const Expr i = Expr::Axis(0, 10), j = Expr::Axis(1, 10);
  EXPECT_EQ(Classify(i * 10 + j, {}), AccessClass::kStrided);
  EXPECT_EQ(Classify(i * 10 + j - 1, {j - 1}), AccessClass::kStridedInBox);
  EXPECT_EQ(Classify(Mod(i + j, 4), {}), AccessClass::kGeneral);
  EXPECT_EQ(Classify(Expr::Value(0, 5) * 10 + j, {}), AccessClass::kIndirect);
}

}  // namespace
}  // namespace crossfuse
