// The compiler alone: what its passes make of a graph, read from their dumps.
#include "compiler/compiler.h"

#include <gmock/gmock.h>

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "compiler/ir/views.h"
#include "crossfuse/text.h"

namespace crossfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The dump after each pass, for a graph of static sizes whose inputs are row-major.
std::map<std::string, std::string> Dumps(absl::string_view text, PlanOptions options = {}) {
  const Graph graph = ParseGraph(absl::StrCat("crossfuse 1\n", text)).value();
  Specialization call;
  for (Value input : graph.inputs())
    call.signature.strides.push_back(RowMajorStrides(graph.shape(input)));
  std::map<std::string, std::string> dumps;
  options.verify = true;
  options.dump = [&](absl::string_view dump) {
    dumps.insert(std::pair<std::string, std::string>(
        absl::StrSplit(absl::StripPrefix(dump, "after "), absl::MaxSplits('\n', 1))));
  };
  EXPECT_EQ(Compile(graph, call, options).status(), absl::OkStatus());
  return dumps;
}

std::vector<std::string> Steps(absl::string_view text, const PlanOptions& options = {},
                               const char* pass = "reuse_donated") {
  std::vector<std::string> steps;
  const std::string plan = Dumps(text, options).at(pass);
  for (absl::string_view line : absl::StrSplit(plan, '\n', absl::SkipEmpty())) {
    if (!absl::StrContains(line, "strides")) steps.emplace_back(absl::StripPrefix(line, "  "));
  }
  return steps;
}

TEST(Compiler, BuildsAConcatenationInPlace) {
  EXPECT_EQ(Dumps("x = input f32[4]\ny = input f32[2]\noutput cat([x, y], 0)").at("assign_memory"),
            R"(  %0: f32[4] = input 0 strides [1]
  %1: f32[2] = input 1 strides [1]
  %2: f32[4] = store %0 into %4 strides [1]
  %3: f32[2] = store %1 into %4 offset 4 strides [1]
  %4: f32[6] = allocation %2 %3 strides [1]
  output %4
)");
}

TEST(Compiler, OffloadsInStepsAndBringsInputsBackLast) {
  EXPECT_THAT(
      Steps("x = input f32[4]\nupdate x = exp(x)\noutput neg(x)", {.offload = true}, "offload"),
      ElementsAre("allocate t1", "upload t0 to t2", "allocate t3", "launch exp writes t2 t3",
                  "download t3 to t1", "download t2 to t0", "return t1"));
}

TEST(Compiler, ReusesADonatedInput) {
  EXPECT_THAT(Steps("x = input f32[100000]\noutput exp(x)", {.donated = {0}}),
              ElementsAre("reuse t0 as t1", "launch exp writes t1", "return t1"));
}

constexpr absl::string_view kProducts = R"(
    a = input f32[64, 64]
    b = input f32[64, 64]
    output matmul(matmul(a, permute(b, [1, 0])), b))";

TEST(Compiler, GivesTheLibraryItsOperandsAndResultsWithoutCopies) {
  EXPECT_THAT(
      Steps(kProducts, {.device = {.library_matmul = true}}, "build_plan"),
      ElementsAre("allocate t2", "launch the library's matmul reads t0 t1 writes t2", "allocate t3",
                  "launch the library's matmul reads t2 t1 writes t3", "return t3"));
}

TEST(Compiler, GeneratesOnlyTheProductThatTheLibraryRefused) {
  const PlanOptions options{.device = {.library_matmul = true}, .refusals = {.no_library = {3}}};
  EXPECT_THAT(Steps(kProducts, options, "build_plan"),
              ElementsAre("allocate t2", "launch sum reads t0 t1 writes t2", "allocate t3",
                          "launch the library's matmul reads t2 t1 writes t3", "return t3"));
}

// The first call's large result is not needed until the end, and the second call's is the peak.
std::string Backward(absl::string_view traits) {
  return absl::StrCat("x = input f32[8]\nweights = result(call(\"weights\", [x]", traits,
                      "), 0, f32[1000])",
                      R"(
      wide = result(call("wide", []), 0, f32[2000])
      output weights, result(call("narrow", [wide]), 0, f32[8]))");
}

TEST(PostponeCalls, MovesAPureCallPastThePeak) {
  EXPECT_THAT(Steps(Backward(", pure"), {}, "postpone_calls"),
              ElementsAre("call wide -> t2", "call narrow t2 -> t3", "call weights t0 -> t1",
                          "return t1 t3"));
}

TEST(PostponeCalls, MovesAProductButNotPastAnUpdateOfItsOperand) {
  const auto steps = [](absl::string_view update) {
    return Steps(absl::StrCat("x = input f32[8, 32]\nweights = contract(x, x, f32, [[0], [0]])\n",
                              update, R"(
        wide = result(call("wide", []), 0, f32[2000])
        output weights, result(call("narrow", [wide]), 0, f32[8]))"),
                 {.device = {.kernel_version = 2}}, "postpone_calls");
  };
  EXPECT_THAT(steps(""), ElementsAre("call wide -> t2", "call narrow t2 -> t3", "allocate t1",
                                     "launch dot reads t0 writes t1", "return t1 t3"));
  const auto updating = steps("update x = exp(x)");
  const auto place = [&](absl::string_view text) {
    return std::ranges::find_if(updating,
                                [&](const auto& s) { return absl::StrContains(s, text); });
  };
  EXPECT_NE(place("writes t0"), updating.end());
  EXPECT_LT(place("launch dot"), place("writes t0"));
}

TEST(PostponeCalls, MovesNoOtherCall) {
  const auto dumps = Dumps(Backward(""));
  EXPECT_EQ(dumps.at("postpone_calls"), dumps.at("build_plan"));
}

TEST(PostponeCalls, StopsAtAnUpdateOfAnOperand) {
  const auto dumps = Dumps(R"(
      x = input f32[8]
      weights = result(call("weights", [x], pure), 0, f32[1000])
      update x = exp(x)
      wide = result(call("wide", []), 0, f32[2000])
      output weights, result(call("narrow", [wide]), 0, f32[8]))");
  const std::string& plan = dumps.at("postpone_calls");
  EXPECT_LT(plan.find("call weights"), plan.find("writes t0"));
  EXPECT_NE(plan.find("writes t0"), std::string::npos);
}

TEST(Dag, VerifierNamesTheNode) {
  Dag dag;
  const Value x = dag.Append({.op = ir::Input{0}, .shape = {2, 3}, .strides = {3, 1}});
  dag.Append(dag.Unary(ir::Permute{{1, 0}}, x, {3, 2}, 0));
  EXPECT_EQ(Verify(dag), absl::OkStatus());
  dag.nodes[1].op = ir::Permute{{1, 1}};
  EXPECT_THAT(Verify(dag).message(), HasSubstr("%1 does not suit its operands"));
  dag.nodes[1].operands = {{1}};
  EXPECT_THAT(Verify(dag).message(), HasSubstr("not defined before it"));
}

TEST(Views, StridesAgreeWithIndices) {
  Dag dag;
  const Value x = dag.Append({.op = ir::Input{0}, .shape = {4, 1, 6}, .strides = {6, 6, 1}});
  const std::pair<ir::Operation, Shape> views[] = {{ir::Permute{{2, 0, 1}}, {6, 4, 1}},
                                                   {ir::Broadcast{{0, 2, 3}}, {4, 2, 5, 6}},
                                                   {ir::Slice{{1, 0, 1}, {1, 1, 2}}, {3, 1, 3}},
                                                   {ir::Reshape{}, {1, 4, 6}},
                                                   {ir::Reshape{}, {3, 8}}};
  for (const auto& [op, shape] : views) {
    const DagNode view = dag.Unary(op, x, shape, 0);
    const Strided strided = ResultStrides(dag, view, {dag[x].strides, 7}).value();
    for (int64_t element = 0; element < Product(shape).constant(); ++element) {
      const Index index = Reindex({element}, {Product(shape)}, shape);
      EXPECT_EQ(strided.offset + Dot(index, strided.strides),
                Dot(OperandIndex(dag, view, index), dag[x].strides) + 7);
    }
  }
  EXPECT_FALSE(ResultStrides(dag, dag.Unary(ir::Reshape{}, x, {24}, 0), {{8, 8, 1}}));
}

}  // namespace
}  // namespace crossfuse
