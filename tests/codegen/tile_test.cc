// The tile scheduler's choices, and its checks on a dialect. tile.xf tests the code that it writes.
#include "absl/strings/str_replace.h"
#include "codegen/test_section.h"
#include "crossfuse/codegen/tile/program.h"
#include "gmock/gmock.h"

namespace crossfuse::tile {
namespace {

using testing::HasSubstr;

constexpr DeviceProperties kDevice = {.cores = 8, .scratch_bytes = 128 * 1024};
constexpr char kAscend[] =
#include "ascend/dialect.inc"
    ;

// x - max(x) over rows, and its sums over columns.
Kernel BothWays() {
  Kernel kernel;
  const Expr rows = test::NewSymbol(kernel), columns = test::NewSymbol(kernel);
  test::TestSection b(kernel, {rows}, {columns});
  const int32_t x = b.Input(DType::kF32, b.Dense({0, 1}));
  const int32_t y = b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x}));
  b.Output(b.Dense({0, 1}), y);
  b.Output(b.axis(1), b.Reduce(Combiner::kSum, {y}, Stage::Kind::kColumn), Store::Scope::kColumn);
  return kernel;
}

TEST(TileSchedules, FollowTheSizesAndReadBack) {
  const Dialect dialect(kAscend);
  for (const auto& [rows, columns, start, kernels] :
       {std::tuple(500, 100, "columns fused; tile", 2),
        {500, 50000, "columns; rows; tile", 2},
        {1, 500000, "columns; rows parts=8; tile", 5},
        {0, 100, "columns; rows none; rows empty; tile", 1}}) {
    const std::string key = ChooseVariant(BothWays(), {rows, columns}, kDevice, dialect).value();
    EXPECT_THAT(key, testing::StartsWith(start));
    EXPECT_EQ(Generate(BothWays(), key, kDevice, dialect).value().kernels.size(), kernels) << key;
  }
}

TEST(TileDialects, AreCheckedAgainstTheTable) {
  for (const auto& [from, to, error] :
       {std::tuple("void xf_load_part(", "void xf_load_some(", "has no xf_load_part"),
        {"void xf_v_wrap_u8(", "void xf_wrap_u8(", "has no xf_v_wrap_u8"},
        {"xf_end() {", "xf_end(i32 side) {", "xf_end has 1 parameters, and is called with 0"},
        {"xf_v_exp_f32(u32 to, ", "xf_v_exp_f32(", "xf_v_exp_f32 has 2 parameters"},
        {"xf_v_log_f32", "xf_v_ln_f32", "xf_v_ln_f32 names no op"}}) {
    const Dialect dialect(absl::StrReplaceAll(kAscend, {{from, to}}));
    EXPECT_THAT(ChooseVariant(BothWays(), {5, 5}, kDevice, dialect).status().ToString(),
                HasSubstr(error));
  }
}

}  // namespace
}  // namespace crossfuse::tile
