// The plugin's use of the driver: contexts and the fault flag.
#include <cuda.h>
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "backends/cuda/harness.h"
#include "codegen/test_section.h"

namespace crossfuse::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Case Gather(std::vector<double> positions, std::vector<double> table) {
  Case c = {.symbols = {std::ssize(table)}};
  const Expr size = NewSymbol(c.kernel);
  TestSection b(c.kernel, {std::ssize(positions)}, {});
  b.Output(b.axis(0), b.Input(DType::kF32, b.Checked(b.Input(DType::kI64, b.axis(0)), size)));
  c.inputs = {positions, std::move(table), positions};
  return c;
}

TEST(Context, IsBorrowedOnAFreshThreadAndGivenBack) {
  Check(Gather({0, 1, 1}, {4, 5}));
  std::thread([] {
    Check(Gather({1, 0, 1}, {4, 5}));
    const auto get_current = reinterpret_cast<decltype(&cuCtxGetCurrent)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"));
    CUcontext context = nullptr;
    ASSERT_EQ(get_current(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}

TEST(Faults, AreReportedOnceAndTouchNoMemory) {
  for (const Case& bad :
       {Gather({0, 2, 1}, {4, 5}), Gather({0, -1, 1}, {4, 5}), Gather({0, 0, 0}, {})}) {
    const absl::Status status = Launch(bad).status();
    EXPECT_TRUE(absl::IsOutOfRange(status)) << status;
    EXPECT_THAT(status.ToString(), HasSubstr("index"));
    Check(Gather({0, 1, 1}, {4, 5}));
  }
}

TEST(Faults, AreNotFlaggedByThreadsBeyondTheGrid) {
  Case c = {.inputs = {{7, -7, 9}, {2, 2, -1}, {0, 0, 0}}};
  TestSection b(c.kernel, {3}, {});
  const int32_t dividend = b.Input(DType::kI32, b.axis(0));
  b.Output(b.axis(0), b.Apply(Op::kDiv, dividend, b.Input(DType::kI32, b.axis(0))));
  EXPECT_THAT(Launch(c).value().after[2], ElementsAre(3, -3, -9));
  c.inputs[1][2] = 0;
  EXPECT_THAT(Launch(c).status().ToString(), HasSubstr("zero"));
}

}  // namespace
}  // namespace crossfuse::test
