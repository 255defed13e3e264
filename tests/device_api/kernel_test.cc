#include "crossfuse/device_api/kernel.h"

#include <gmock/gmock.h>

#include <fstream>
#include <random>

#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/section_builder.h"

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

// Causal attention: parallel q, inner j, local d and e.
Kernel Attention() {
  const Expr length = Expr::Symbol(0, 1);
  Section section{.extents = {length, length, 64, 32}, .parallel = 1, .local = 2};
  const Expr q = section.axis(0), j = section.axis(1), d = section.axis(2), e = section.axis(3);
  SectionBuilder b(section);
  const int32_t query = b.Load(0, DType::kBF16, q * 64 + d),
                key = b.Load(1, DType::kBF16, j * 64 + d);
  const int32_t score = b.Dot(query, key, d.axes()), value = b.Load(2, DType::kBF16, j * 32 + e);
  section.stages.push_back(
      {Stage::Kind::kSoftmaxDot, Combiner::kSum, {score, value}, j.axes(), {q - j}});
  section.stores.push_back({.scope = Store::Scope::kAxes,
                            .buffer = 3,
                            .index = q * 32 + e,
                            .value = b.Result(1, 0),
                            .axes = (q + e).axes()});
  section.stores.push_back({Store::Scope::kRow, 4, q, b.Result(1, 1)});
  const Buffer read{DType::kBF16}, written{DType::kF32, Access::kWrite};
  return {
      .symbols = {length}, .buffers = {read, read, read, written, written}, .sections = {section}};
}

TEST(Kernel, VersionTwoKeepsItsBytes) {
  std::ifstream file(FROZEN_KERNELS "/v2/attention.kernel", std::ios::binary);
  const std::string frozen(std::istreambuf_iterator<char>(file), {});
  EXPECT_EQ(Serialize(Attention()), frozen);
  const absl::StatusOr<Kernel> read = Deserialize(frozen);
  ASSERT_TRUE(read.ok()) << read.status();
  EXPECT_EQ(RequiredVersion(*read), 2);
  EXPECT_EQ(ToString(*read), ToString(Attention()));
  for (const char* line : {"inner i1 < s0, local i2 < 64", "stage 0: dot of v0, v1 over i2",
                           "softmax_dot of v2, v3 over i1 if ", "store for each i0 i3 b3["}) {
    EXPECT_THAT(ToString(*read), HasSubstr(line));
  }
}

// The columns of ranks 2 to 6 in each row: parallel i, inner j, local r.
Kernel Ranks() {
  const Expr rows = Expr::Symbol(0, 1);
  Section section{.extents = {rows, 100, 5}, .parallel = 1, .local = 1};
  const Expr i = section.axis(0), j = section.axis(1), r = section.axis(2);
  SectionBuilder b(section);
  const int32_t column =
      b.Reduce(Combiner::kSum, {b.Load(0, DType::kI32, i * 100 + j)}, Stage::Kind::kSort);
  section.body[column].index = r + 2;
  section.stores.push_back({.scope = Store::Scope::kAxes,
                            .buffer = 1,
                            .index = i * 5 + r,
                            .value = column,
                            .axes = (i + r).axes()});
  return {.symbols = {rows},
          .buffers = {{DType::kI32}, {DType::kI64, Access::kWrite}},
          .sections = {section}};
}

TEST(Kernel, VersionThreeKeepsItsBytes) {
  std::ifstream file(FROZEN_KERNELS "/v3/ranks.kernel", std::ios::binary);
  const std::string frozen(std::istreambuf_iterator<char>(file), {});
  EXPECT_EQ(Serialize(Ranks()), frozen);
  const absl::StatusOr<Kernel> read = Deserialize(frozen);
  ASSERT_TRUE(read.ok()) << read.status();
  EXPECT_EQ(RequiredVersion(*read), 3);
  EXPECT_THAT(ToString(*read), HasSubstr("result 0 of stage 0 at rank i2 + 2"));
}

TEST(Kernel, ASortIsAloneAndCountsItsRanks) {
  const auto complaint = [](absl::FunctionRef<void(Section&)> change) {
    Kernel kernel = Ranks();
    change(kernel.sections[0]);
    return Complaint(kernel);
  };
  EXPECT_THAT(complaint([](Section& s) { s.stages.push_back({.operands = {0}}); }),
              HasSubstr("no other stage"));
  EXPECT_THAT(complaint([](Section& s) { s.stores[0].axes = 7; }), HasSubstr("along its ranks"));
  EXPECT_THAT(complaint([](Section& s) { s.body[1].index = s.axis(2) * 2; }),
              HasSubstr("count along the local axes"));
  EXPECT_THAT(complaint([](Section& s) { s.body[0].dtype = DType::kF32; }),
              HasSubstr("a sort does not take f32"));
}

TEST(Kernel, VerifierKeepsLocalAxesWithinTheirStages) {
  const auto complaint = [](absl::FunctionRef<void(Section&)> change) {
    Kernel kernel = Attention();
    change(kernel.sections[0]);
    return Complaint(kernel);
  };
  EXPECT_THAT(complaint([](Section& s) { s.stages[0].axes = 1; }),
              HasSubstr("only inner and local"));
  EXPECT_THAT(complaint([](Section& s) { s.stages[0].axes = 0; }), HasSubstr("outside its scope"));
  EXPECT_THAT(complaint([](Section& s) { s.stores[0].axes = 1; }), HasSubstr("outside its scope"));
  EXPECT_THAT(complaint([](Section& s) { s.stores[0].axes = 16; }), HasSubstr("does not have"));
  EXPECT_THAT(complaint([](Section& s) { s.local = 4; }), HasSubstr("4 local axes of 4"));
  EXPECT_THAT(complaint([](Section& s) { s.stages[1].kind = Stage::Kind::kDot; }),
              HasSubstr("does not take f32 and bf16"));
  EXPECT_THAT(complaint([](Section& s) { s.stages.push_back({.operands = {4}}); }),
              HasSubstr("its stage is no dot"));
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
