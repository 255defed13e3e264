#include "backends/cpu/check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "backends/cpu/buffers.h"

namespace crossfuse::cpu_test {

void CheckVariants(const Builder& b, const std::vector<std::string>& variants, double tolerance,
                   const std::string& target) {
  const std::vector<std::vector<double>> want =
      Expected(b.kernel, b.symbols, MakeBuffers(b.kernel, b.symbols, true));
  for (const std::string& variant : variants) {
    SCOPED_TRACE(variant + "\n" + ToString(b.kernel) + testing::PrintToString(b.symbols));
    const absl::StatusOr<Runner> runner = Runner::Create(b.kernel, b.symbols, target, variant);
    ASSERT_TRUE(runner.ok()) << runner.status();
    for (bool guard_end : {true, false}) {
      const std::vector<Memory> buffers = MakeBuffers(b.kernel, b.symbols, guard_end);
      // A run that reads more than the caches hold takes loops of its own.
      ASSERT_EQ(runner->Run(buffers, /*threads=*/3, guard_end ? 0 : int64_t{1} << 40),
                absl::OkStatus());
      for (size_t i = 0; i < buffers.size(); ++i) {
        const int64_t at = FirstDifference(buffers[i], want[i], tolerance);
        ASSERT_EQ(at, -1) << "buffer " << i << " has " << buffers[i].Get(at) << ", not "
                          << want[i][at];
      }
    }
  }
}

void Check(const Builder& b, const std::string& pattern, double tolerance,
           const std::string& target) {
  std::vector<std::string> variants = Candidates(b.kernel, b.symbols, target).value();
  EXPECT_EQ(variants.at(0), Select(b.kernel, b.symbols, target).value());
  if (!pattern.empty()) EXPECT_THAT(variants[0], testing::ContainsRegex(pattern));
  EXPECT_EQ(std::set(variants.begin(), variants.end()).size(), variants.size());
  std::ranges::reverse(variants);  // So that Runner::parallel_calls tells of the first.
  CheckVariants(b, variants, tolerance, target);
}

}  // namespace crossfuse::cpu_test
