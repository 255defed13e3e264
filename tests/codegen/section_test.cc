// The middle end that all schedulers share.
#include <cmath>

#include "absl/strings/str_join.h"
#include "codegen/test_section.h"
#include "crossfuse/internal/accesses.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"
#include "crossfuse/internal/sweeps.h"
#include "crossfuse/section/masks.h"
#include "crossfuse/section/moments.h"
#include "crossfuse/section/softmax.h"
#include "crossfuse/section/variant_key.h"
#include "gmock/gmock.h"

namespace crossfuse::test {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::HasSubstr;
using Scope = Store::Scope;

// Each test builds on 4 rows of 8 columns, and x, which is v0.
class Sections : public testing::Test {
 protected:
  static std::string Text(const Section& section) {
    const std::string text = ToString(Kernel{.sections = {section}});
    return text.substr(text.find('\n'));
  }

  std::string Sweeps(SweepOptions options = {}) {
    const std::vector<Sweep> sweeps =
        AssignSweeps(section, kernel.buffers, AnalyzeDependence(section), options);
    return absl::StrJoin(sweeps, " |", [](std::string* out, const Sweep& sweep) {
      for (int i : sweep.row_stages) absl::StrAppend(out, " row", i);
      for (int i : sweep.column_stages) absl::StrAppend(out, " column", i);
      for (int i : sweep.scan_totals) absl::StrAppend(out, " total", i);
      for (int i : sweep.scans) absl::StrAppend(out, " scan", i);
      for (int i : sweep.stores) absl::StrAppend(out, " store", i);
    });
  }

  int32_t Softmax(int32_t of) {
    const int32_t e = b.Apply(Op::kExp, {b.Apply(Op::kSub, of, b.Reduce(Combiner::kMax, {of}))});
    return b.Apply(Op::kDiv, e, b.Reduce(Combiner::kSum, {e}));
  }

  Kernel kernel;
  TestSection b{kernel, {4}, {8}};
  Section& section = b.section();
  const Expr index = b.Dense({0, 1});
  const int32_t x = b.Input(kF32, index);
};

TEST_F(Sections, StoresGoAsEarlyAsTheyCan) {
  b.Output(index, Softmax(x));
  b.Output(index, x);
  b.Output(b.axis(1), b.Reduce(Combiner::kSum, {x}, Stage::Kind::kColumn), Scope::kColumn);
  EXPECT_EQ(Sweeps(), " row0 column2 store1 | row1 | store0");
  EXPECT_EQ(Sweeps({.column_stages = false, .stores_last = true}), " row0 | row1 | store0 store1");
  const auto sweeps = AssignSweeps(section, kernel.buffers, AnalyzeDependence(section));
  EXPECT_THAT(CountSweepsUsing(section, sweeps), ElementsAre(3, 2, 2, 2, 1, 1, 0));
}

TEST_F(Sections, InPlaceStoresWaitForTheLastRead) {
  b.Overwrite(x, b.Apply(Op::kNeg, {x}));
  b.Output(index, Softmax(x));
  EXPECT_EQ(Sweeps(), " row0 | row1 | store1 store0");
}

TEST_F(Sections, ScansRunLastWithTheirStores) {
  b.Output(index, b.Reduce(Combiner::kSum, {x}, Stage::Kind::kScan));
  EXPECT_EQ(Sweeps(), " scan0 store0");
  EXPECT_EQ(Sweeps({.split_rows = true}), " total0 | scan0 store0");
  b.Output(index, b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x})));
  EXPECT_EQ(Sweeps(), " row1 | scan0 store1 store0");
}

TEST_F(Sections, AccessesKnowTheirAxes) {
  const Expr row = b.Checked(b.Input(kI64, b.axis(0)), 100);
  b.Output(FloorDiv(b.axis(1), 2) * 4 + b.axis(0), b.Input(kF16, row * 64 + b.axis(1)));
  const std::vector<MemoryAccess> all = ListAccesses(section, AnalyzeDependence(section));
  ASSERT_EQ(all.size(), 4);
  const MemoryAccess &gather = all[2], &store = all[3];
  EXPECT_EQ(gather.axes, AxisBit(0) | AxisBit(1));
  EXPECT_EQ(gather.indirect_axes, AxisBit(0));
  EXPECT_TRUE(store.is_store() && !store.indirect && store.dtype == kF16);
  EXPECT_EQ(store.Step(1, {}), 0);
  EXPECT_EQ(store.Step(1, {}, /*from=*/1), 4);
}

TEST_F(Sections, DeadCodeGoesAndTheRestIsRenumbered) {
  b.Reduce(Combiner::kMin, {x});
  const Expr row = b.Checked(b.Input(kI64, b.axis(0)), 100);
  b.Output(b.axis(0), b.Reduce(Combiner::kSum, {b.Input(kF32, row + b.axis(1))}), Scope::kRow);
  RemoveDeadCode(section);
  EXPECT_EQ(Text(section), R"(
  section parallel i0 < 4, inner i1 < 8
    v0: i64 = load b1[i0]
    v1: i64 = check_index v0 < 100
    v2: f32 = load b2[i1 + v1]
    v3: f32 = result 0 of stage 0
    stage 0: sum of v2 over each row
    store for each row b3[i0] = v3
)");
  section.stages.push_back({.operands = {2}});  // No instruction reads it.
  RemoveDeadCode(section);
  EXPECT_EQ(section.stages.size(), 1);
}

TEST_F(Sections, ARewriterCopiesWhatIsNeededToAnotherGrid) {
  const int32_t top = b.Reduce(Combiner::kArgMax, {x, b.Index(b.axis(1))});
  const int32_t sum = b.Reduce(Combiner::kSum, {b.Apply(Op::kExp, {x})});
  b.Output(b.axis(0), b.Apply(Op::kDiv, top, sum), Scope::kRow);
  b.Output(b.axis(0), b.Second(top), Scope::kRow);
  Section to{.extents = {8}};
  SectionRewriter third_row(section, to, {2, to.axis(0)});
  third_row.replace = [&](int32_t id) {
    return id == sum ? std::optional(third_row.Load(7, kF32, 0)) : std::nullopt;
  };
  for (const Store& store : section.stores) third_row.Copy(store);
  EXPECT_EQ(Text(to), R"(
  section inner i0 < 8
    v0: f32 = load b0[i0 + 16]
    v1: i64 = index i0
    v2: f32 = result 0 of stage 0
    v3: f32 = load b7[0]
    v4: f32 = div v2, v3
    v5: i64 = result 1 of stage 0
    stage 0: argmax of v0, v1 over each row
    store for each row b1[2] = v4
    store for each row b2[2] = v5
)");
}

TEST_F(Sections, MomentsBecomeSums) {
  const int32_t mean = b.Reduce(Combiner::kMoments, {x});
  for (int32_t result : {mean, b.Second(mean)}) b.Output(b.axis(0), result, Scope::kRow);
  Section to;
  SectionRewriter r(section, to);
  r.replace_stage = [&](const Stage& s) { return ExpandMoments(r, r.Copy(s.operands[0]), kF32); };
  r.CopyAll();
  EXPECT_EQ(Text(to), R"(
  section parallel i0 < 4, inner i1 < 8
    v0: f32 = load b0[i0*8 + i1]
    v1: i64 = index 8
    v2: f32 = cast v1
    v3: f32 = result 0 of stage 0
    v4: f32 = div v3, v2
    v5: f32 = sub v0, v4
    v6: f32 = mul v5, v5
    v7: f32 = result 0 of stage 1
    v8: f32 = result 0 of stage 2
    v9: f32 = div v7, v2
    v10: f32 = 0
    v11: f32 = mul v7, v9
    v12: f32 = sub v8, v11
    v13: f32 = max v12, v10
    v14: f32 = add v4, v9
    stage 0: sum of v0 over each row
    stage 1: sum of v5 over each row
    stage 2: sum of v6 over each row
    store for each row b1[i0] = v14
    store for each row b2[i0] = v13
)");
}

TEST_F(Sections, EachSoftmaxLosesASweep) {
  b.Output(index, Softmax(Softmax(x)));
  b.Output(index, b.Apply(Op::kSub, x, section.stages[2].operands[0]));
  EXPECT_EQ(SubtractedMaximum(section, section.body[2]), 0);
  EXPECT_EQ(SubtractedMaximum(section, section.body.back()), std::nullopt);
  EXPECT_EQ(Sweeps(), " row0 | row1 | row2 store1 | row3 | store0");
  EXPECT_THAT(MergeOnlineSoftmax(section), ElementsAre(1, 0));
  EXPECT_EQ(Sweeps(), " row0 | row1 store1 | store0");
  EXPECT_THAT(Text(section), HasSubstr("v9: f32 = result 1 of stage 1"));
}

struct Rows {
  static constexpr absl::string_view kName = "rows";
  int lanes = 1;
  bool peel = false;
  std::vector<int> order;
  void VisitFields(FieldVisitor visit) {
    visit("lanes", &lanes, PowersOfTwo(1, 16));
    visit("peel", &peel);
    visit("order", &order, {.min = -1});
  }
  friend bool operator==(const Rows&, const Rows&) = default;
};

struct Empty {
  static constexpr absl::string_view kName = "empty";
  void VisitFields(FieldVisitor) {}
  friend bool operator==(const Empty&, const Empty&) = default;
};

TEST(VariantKeys, ReadBack) {
  const std::variant<Rows, Empty> entries[] = {Rows{4, true, {1, -1}}, Empty(), Rows()};
  KeyWriter writer;
  for (const auto& entry : entries) writer.Write(entry);
  EXPECT_EQ(writer.key(), "rows lanes=4 peel order=1,-1; empty; rows");
  KeyReader reader(writer.key());
  std::variant<Rows, Empty> read;
  for (const auto& entry : entries) EXPECT_TRUE(reader.Read(read) && read == entry);
  EXPECT_TRUE(reader.Finish(true).ok());
}

TEST(VariantKeys, ThatAreMalformedAreRefused) {
  for (const char* key : {"", "empty", "rows; rows", "rows lanes", "rows lanes=4=4", "rows team=2",
                          "rows lanes=3", "rows lanes=32", "rows order=-2", "rows order=4294967296",
                          "rows order=1,x", "rows peel=2"}) {
    KeyReader reader(key);
    Rows rows;
    EXPECT_THAT(reader.Finish(reader.Read(rows)).ToString(), HasSubstr("not a variant")) << key;
  }
}

// The operands that must be moderate before keys are skipped, or -1 if none may be. `mask` takes
// the scores and a condition.
int CountModerate(absl::FunctionRef<int32_t(TestSection&, int32_t, int32_t)> mask) {
  Kernel kernel;
  TestSection s(kernel, {4}, {8, 3, 5});
  s.section().local = 2;
  const int32_t q = s.Input(kF32, s.Dense({0, 2})), k = s.Input(kF32, s.Dense({1, 2}));
  const int32_t scores = s.Dot(q, k, AxisBit(2));
  const int32_t masked = mask(s, scores, s.Input(kBool, s.Dense({0, 1})));
  const int32_t power =
      s.Apply(Op::kExp, {s.Apply(Op::kSub, masked, s.Reduce(Combiner::kMax, {masked}))});
  const int32_t weights = s.Apply(Op::kDiv, power, s.Reduce(Combiner::kSum, {power}));
  s.Dot(weights, s.Input(kF32, s.Dense({1, 3})), AxisBit(1));
  const std::optional<Mask> found = FindMask(s.section());
  return found ? static_cast<int>(found->moderate.size()) : -1;
}

TEST(Masks, AKeyIsSkippedOnlyIfNoStageGainsFromIt) {
  const auto select = [](TestSection& s, int32_t x, int32_t keep, double otherwise = -INFINITY) {
    return s.Apply(Op::kSelect, {keep, x, s.ConstantLike(x, otherwise)});
  };
  const auto add = [&](TestSection& s, int32_t x, int32_t keep) {
    return s.Apply(Op::kAdd, x, select(s, s.ConstantLike(x, 0), keep));
  };
  EXPECT_EQ(CountModerate([&](auto& s, int x, int keep) { return select(s, x, keep); }), 1);
  EXPECT_EQ(CountModerate(add), 3);
  EXPECT_EQ(CountModerate([&](auto& s, int x, int keep) { return select(s, x, keep, -1e30); }), -1);
  // The score could overflow, and its sum with the mask would be a NaN.
  EXPECT_EQ(
      CountModerate([&](auto& s, int x, int keep) { return add(s, s.Apply(Op::kExp, {x}), keep); }),
      -1);
  EXPECT_EQ(CountModerate(
                [&](auto& s, int x, int keep) { return s.Apply(Op::kTanh, {select(s, x, keep)}); }),
            -1);
  for (const auto& [combiner, count] : {std::pair{Combiner::kMin, 1}, {Combiner::kMax, -1}}) {
    EXPECT_EQ(CountModerate([&](auto& s, int x, int keep) {
                const int32_t masked = select(s, x, keep);
                s.Reduce(combiner, {s.Apply(Op::kEq, masked, s.ConstantLike(x, -INFINITY))});
                return masked;
              }),
              count);
  }
}

}  // namespace
}  // namespace crossfuse::test
