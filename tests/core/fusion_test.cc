// What the compiler makes of a graph. Every plan is also run and held to the reference.
#include "core/graphs.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

std::vector<PlannedLaunch> Plan(absl::string_view body, const std::vector<int64_t>& symbols = {}) {
  const Graph graph = Parse(body);
  const std::vector<Tensor> inputs = InputsOf(graph, symbols);
  std::vector<PlannedLaunch> launches = PlanLaunches(graph, {inputs}).value();
  ExpectSameAsReference(*OnCpu(graph), inputs);
  return launches;
}

// The one section of the one launch.
Section Only(absl::string_view body, const std::vector<int64_t>& symbols = {}) {
  const std::vector<PlannedLaunch> launches = Plan(body, symbols);
  std::string text;
  for (const PlannedLaunch& launch : launches)
    text += launch.boundary + "\n" + ToString(launch.kernel);
  EXPECT_TRUE(launches.size() == 1 && launches[0].kernel.sections.size() == 1) << text;
  return launches.at(0).kernel.sections.at(0);
}

int Count(const Section& section, Op op) {
  return std::ranges::count_if(section.body, [&](const Instr& instr) {
    return instr.kind == Instr::Kind::kOp && instr.op == op;
  });
}

bool AllStrided(const Section& section) {
  auto strided = [](const auto& access) {
    return Classify(access.index, access.guard) == AccessClass::kStrided;
  };
  return std::ranges::all_of(section.body, strided) && std::ranges::all_of(section.stores, strided);
}

TEST(Fusion, DenseAxesMergeIntoOne) {
  EXPECT_THAT(Only("x = input f32[4, 5, 6]\noutput exp(x), neg(x)").extents, ElementsAre(120));
}

TEST(Fusion, SoftmaxIsTwoStagesAndOneExponential) {
  const Section section = Only(R"(
      symbol m
      symbol n >= 1
      x = input f32[m, n]
      e = exp(sub(x, broadcast(reduce(max, x, [1]), [m, n], [0])))
      output div(e, broadcast(reduce(sum, e, [1]), [m, n], [0])))",
                               {300, 1000});
  EXPECT_THAT(section.stages, SizeIs(2));
  EXPECT_THAT(section.stores, SizeIs(1));
  EXPECT_EQ(Count(section, Op::kExp), 1);
}

TEST(Fusion, ANormStoresRowsAndElementsTogether) {
  const Section section = Only(R"(
      x = input f32[8, 6, 40, 30]
      groups = reshape(add(x, 1), [8, 2, 3600])
      mean = reduce(mean, groups, [2])
      scale = rsqrt(div(reduce(m2, groups, [2]), 3600))
      centred = sub(groups, broadcast(mean, [8, 2, 3600], [0, 1]))
      w = input f32[6]
      y = reshape(mul(centred, broadcast(scale, [8, 2, 3600], [0, 1])), [8, 6, 40, 30])
      output mul(y, broadcast(w, [8, 6, 40, 30], [1])), mean, scale)");
  EXPECT_THAT(section.stages, SizeIs(1));
  EXPECT_THAT(section.stores, SizeIs(3));
  EXPECT_TRUE(AllStrided(section));
}

TEST(Fusion, RowAndColumnReductionsShareOnePass) {
  const Section section = Only(R"(
      g = input f32[700, 256]
      x = input f32[700, 256]
      p = mul(g, x)
      output sub(g, broadcast(reduce(sum, p, [1]), [700, 256], [0])), cast(reduce(sum, p, [0]), f64))");
  EXPECT_EQ(std::ranges::count(section.stages, Stage::Kind::kColumn, &Stage::kind), 1);
  EXPECT_THAT(section.extents, ElementsAre(700, 256));
}

TEST(Fusion, AReshapeThatStridesCannotExpressSplitsAnAxis) {
  EXPECT_TRUE(AllStrided(Only(R"(
      symbol s
      symbol h
      a = input f32[h, s, 8]
      c = input f32[s, h*8]
      output add(c, reshape(permute(neg(a), [1, 0, 2]), [s, h*8])))",
                              {50, 12})));
}

TEST(Fusion, ASymbolicSizeIsKnownToBeAMultipleOfItsDivisor) {
  constexpr absl::string_view kBlocks = R"(
      symbol n
      x = input f32[9, n]
      blocks = reshape(x, [9, n//8, 8])
      peak = broadcast(reduce(max, blocks, [2]), [9, n//8, 8], [0, 1])
      output reshape(div(blocks, peak), [9, n]))";
  EXPECT_TRUE(AllStrided(Only(kBlocks, {40})));
}

TEST(Fusion, ASmallRatioOfSymbolicSizesIsAConstant) {
  constexpr absl::string_view kWindows = R"(
      symbol n
      symbol m
      x = input f32[9, n]
      y = input f32[9, m]
      windows = reshape(slice(x, [0, 1], [1, 1], [9, n - 2]), [9, m, (n - 2)//m])
      output mul(reduce(sum, windows, [2]), y))";
  EXPECT_TRUE(Only(kWindows, {82, 40}).stages.empty());
  EXPECT_EQ(Only(kWindows, {402, 40}).stages.size(), 1);
}

TEST(Fusion, CallsShareAnEqualOperandUnlessTheCallerCouldGetIt) {
  const auto stores_for = [](absl::string_view outputs) {
    const Graph graph = Parse(absl::StrCat(R"(
        x = input f32[64]
        a = result(call("f", [materialize(exp(x), [1])]), 0, f32[64])
        b = result(call("g", [materialize(exp(x), [1])]), 0, f32[64])
        output )",
                                           outputs));
    size_t stores = 0;
    const std::vector<Tensor> inputs = InputsOf(graph, {});
    const std::vector<PlannedLaunch> launches = PlanLaunches(graph, {inputs}).value();
    for (const PlannedLaunch& launch : launches) {
      for (const Section& section : launch.kernel.sections) stores += section.stores.size();
    }
    return stores;
  };
  EXPECT_EQ(stores_for("add(a, b)"), 2);  // One operand, and the sum.
  EXPECT_EQ(stores_for("a, b"), 2);       // Two operands, which the results may be views of.
}

TEST(Fusion, AHugeTemporaryIsReadBeforeTheNextIsMade) {
  const Graph graph = Parse(R"(
      x = input f32[9000, 9000]
      y = input f32[9001, 9000]
      a = scan(sum, x, 1)
      b = scan(sum, y, 1)
      output pad(a, 0, [0, 1], [0, -1]), pad(b, 0, [0, 1], [0, -1]))");
  float unread = 0;
  const std::vector<Tensor> inputs = {{DType::kF32, {9000, 9000}, {9000, 1}, &unread},
                                      {DType::kF32, {9001, 9000}, {9000, 1}, &unread}};
  const std::vector<PlannedLaunch> launches = PlanLaunches(graph, {inputs}).value();
  std::vector<size_t> stages;
  stages.reserve(launches.size());
  for (const PlannedLaunch& launch : launches) {
    stages.push_back(launch.kernel.sections[0].stages.size());
  }
  EXPECT_THAT(stages, ElementsAre(1, 0, 1, 0));
}

TEST(Fusion, RoundingStaysBetweenNarrowOps) {
  // Widen, round and widen again between the two ops, and round. Negation needs no rounding.
  EXPECT_EQ(Count(Only("x = input bf16[64]\noutput mul(neg(div(x, 3)), 7)"), Op::kCast), 4);
}

TEST(Fusion, PadsAndShortConcatenationsAreGuardedLoads) {
  const Section section = Only(R"(
      x = input f32[6, 16]
      turned = cat([neg(slice(x, [0, 8], [1, 1], [6, 8])), slice(x, [0, 0], [1, 1], [6, 8])], 1)
      output exp(pad(turned, 2, [1, -3], [-2, 4])))");
  for (const Instr& instr : section.body) {
    if (instr.kind != Instr::Kind::kLoad) continue;
    EXPECT_EQ(Classify(instr.index, instr.guard), AccessClass::kStridedInBox);
  }
}

TEST(Fusion, AStoredConcatenationIsWrittenPartByPart) {
  const auto launches =
      Plan("a = input f32[4, 9]\nb = input f32[4, 2]\noutput cat([a, exp(b), a], 1)");
  ASSERT_THAT(launches, SizeIs(1));
  EXPECT_THAT(ToString(launches[0].kernel), testing::Not(HasSubstr("select")));
}

TEST(Fusion, IndependentSmallTensorsShareALaunch) {
  const auto launches = Plan(R"(
      a = input f32[7]
      b = input i8[3, 5]
      c = input f64[40, 9]
      output neg(a), mul(b, 99), reduce(sum, c, [1]))");
  ASSERT_THAT(launches, SizeIs(1));
  EXPECT_THAT(launches[0].kernel.sections, SizeIs(3));
}

TEST(Fusion, ANestedReductionIsABoundaryWithAReason) {
  const auto launches = Plan("x = input f32[50, 60]\noutput reduce(max, reduce(sum, x, [1]), [0])");
  ASSERT_THAT(launches, SizeIs(2));
  EXPECT_THAT(launches[1].boundary, HasSubstr("do not fit one grid"));
}

TEST(Fusion, ATotalSharesThePassOfARowReduction) {
  const auto launches = Plan(R"(
      x = input f32[300, 700]
      centred = sub(x, broadcast(reduce(max, x, [0]), [300, 700], [1]))
      output reduce(sum, mul(centred, x), [0, 1]))");
  ASSERT_THAT(launches, SizeIs(2));
  EXPECT_EQ(launches[1].info.bytes_read, 700 * 4);
}

TEST(Fusion, ASumOfOneTermNeedsNoStage) {
  const Section section = Only(R"(
      i = input i8[40]
      g = input bf16[40]
      x = input f32[40, 99]
      chosen = eq(broadcast(iota([99], 0), [40, 99], [1]), broadcast(cast(i, i64), [40, 99], [0]))
      hot = cast(select(chosen, broadcast(g, [40, 99], [0]), 0), f32)
      output sub(hot, mul(x, broadcast(reduce(sum, hot, [1]), [40, 99], [0]))))");
  EXPECT_THAT(section.stages, SizeIs(0));
}

TEST(Fusion, ALongRowsSecondPassReadsWhatTheFirstStored) {
  const Graph graph = Parse(R"(
      x = input f16[2, 4, 1000000]
      pooled = cast(reduce(max, x, [1]), f32)
      total = broadcast(reduce(sum, pooled, [1]), [2, 1000000], [0])
      output cast(div(pooled, total), f16))");
  const std::vector<PlannedLaunch> launches = PlanLaunches(graph, {InputsOf(graph)}).value();
  ASSERT_THAT(launches, SizeIs(2));
  EXPECT_NEAR(launches[1].info.bytes_read, 4e6, 100);
}

TEST(Fusion, IndicesMadeOfPositionsNeedNoCheck) {
  EXPECT_TRUE(AllStrided(Only(R"(
      x = input f32[20, 33]
      i = add(mul(iota([9], 0), 2), 1)
      output gather(x, [select(lt(i, 0), add(i, 20), i)], [0]))")));
}

TEST(Fusion, AMaximumAndItsPositionShareTheirWork) {
  EXPECT_THAT(
      Only("x = input f32[5, 33]\noutput reduce(max, x, [1]), reduce(argmax, x, [1])").stages,
      SizeIs(1));
  const Section window = Only(R"(
      x = input f32[50, 3, 3]
      output reduce(min, x, [1, 2]), div(reduce(argmin, x, [1, 2]), 3))");
  EXPECT_THAT(window.stages, SizeIs(0));
  EXPECT_EQ(Count(window, Op::kMin), 0);
  for (const Instr& instr : window.body) {
    if (instr.op == Op::kDiv) EXPECT_EQ(instr.dtype, DType::kI32);
  }
}

TEST(Fusion, ACheapWideValueIsRecomputedRatherThanStored) {
  const auto launches = Plan(R"(
      x = input i8[600, 1000]
      y = input i8[600, 1000]
      w = mul(add(mul(add(mul(add(cast(x, f64), cast(y, f64)), 3), 1), 5), 2), 7)
      total = reduce(max, reduce(sum, w, [1]), [0])
      output cast(lt(mul(w, 1000), broadcast(total, [600, 1000], [])), i8))");
  int64_t written = 0;
  for (const PlannedLaunch& launch : launches) written += launch.info.bytes_written;
  EXPECT_LT(written, 2 * 600 * 1000);
}

TEST(Fusion, UpdatesAreInPlaceOnlyWhereThatIsSafe) {
  EXPECT_EQ(Plan("x = input f32[999]\nupdate x = add(x, 1)").at(0).kernel.buffers.at(0).access,
            Access::kReadWrite);
  EXPECT_THAT(Plan("x = input f32[999]\nupdate x = sub(x, slice(x, [998], [-1], [999]))"),
              SizeIs(2));
  Plan("a = input f32[99]\nb = input f32[99]\nupdate a = b\nupdate b = a\noutput a, add(a, b)");
  Plan(R"(
      m = input f32[30]
      x = input f32[30, 500]
      centred = sub(x, broadcast(m, [30, 500], [0]))
      update m = reduce(sum, centred, [1])
      output centred)");
}

TEST(Fusion, SwappingInputsGoesThroughACopy) {
  EXPECT_THAT(Plan("a = input f32[99]\nb = input f32[99]\nupdate a = b\nupdate b = a"),
              SizeIs(testing::Ge(1)));
}

TEST(Fusion, AScatterIntoAnInputWritesOnlyWhatChanges) {
  constexpr absl::string_view kWrite = R"(
      cache = input f32[2, 500, 16]
      row = input f32[1, 2, 16]
      at = input i64[1]
      written = scatter(scatter(cache, neg(row), [at], [1]), row, [add(at, 9)], [1])
      update cache = written
  )";
  int64_t bytes = 0;
  for (const auto& launch : Plan(absl::StrCat(kWrite, "output reduce(max, written, [1])")))
    bytes += launch.info.bytes_written;
  EXPECT_EQ(bytes, 3 * 2 * 16 * 4);
  Plan(absl::StrCat(kWrite, "output written, neg(cache)"));
}

TEST(Fusion, GathersScattersAndScansFuseWithTheirOperands) {
  Only("x = input f32[5, 33]\ni = input i64[7]\noutput neg(gather(exp(x), [i], [0]))");
  Only("x = input f32[5, 33]\noutput neg(scan(sum, add(x, 1), 1))");
  EXPECT_THAT(Plan(R"(
      x = input f32[5, 33]
      u = input f32[7, 33]
      i = input i64[7]
      output scatter(neg(x), mul(u, u), [sub(i, 1)], [0], sum))"),
              SizeIs(2));
}

TEST(Fusion, EmptyTensorsLaunchNothing) {
  EXPECT_THAT(Plan("symbol n\nx = input f32[n, 4]\noutput exp(x), reduce(sum, x, [1])", {0}),
              SizeIs(0));
  Plan(
      "symbol n >= 2\nx = input f32[3, n - 2]\noutput reduce(prod, x, [1]), pad(x, 7, [0, 1], [0, "
      "1])",
      {2});
}

// Each level doubles the paths from the result to the input.
TEST(Fusion, DiamondsOfViewsDoNotExplode) {
  std::string text = "v0 = input i32[6, 10]\n";
  for (int i = 0; i < 60; ++i) {
    absl::StrAppend(&text, "v", i + 1, " = add(v", i, ", reshape(permute(v", i,
                    ", [1, 0]), [6, 10]))\n");
  }
  const Graph graph = Parse(text + "output v60");
  const std::vector<PlannedLaunch> launches = PlanLaunches(graph, {InputsOf(graph)}).value();
  size_t instructions = 0;
  for (const PlannedLaunch& launch : launches)
    instructions += launch.kernel.sections[0].body.size();
  EXPECT_LT(instructions, 5000);
}

TEST(Fusion, ALongChainIsCutIntoBoundedKernels) {
  std::string text = "v0 = input i32[40]\n";
  for (int i = 0; i < 5000; ++i)
    absl::StrAppend(&text, "v", i + 1, " = xor(mul(v", i, ", 3), v", i, ")\n");
  const Graph graph = Parse(text + "output v5000");
  const std::vector<PlannedLaunch> launches = PlanLaunches(graph, {InputsOf(graph)}).value();
  EXPECT_LT(launches.size(), 40);
  for (const PlannedLaunch& launch : launches)
    EXPECT_LT(launch.kernel.sections[0].body.size(), 1000);
}

}  // namespace
}  // namespace crossfuse::test
