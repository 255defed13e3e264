// What needs no driver: real workloads at their GPU size through NVRTC and ptxas, and the messages
// for what is missing.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <iostream>

#include "absl/strings/str_replace.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"

namespace crossfuse {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using enum DType;

Plugin& Cuda() { return *LoadPlugin(CUDA_PLUGIN).value(); }

// A graph with dense inputs, written as PyTorch computes it: in f32, rounding after each operator.
class Workload {
 public:
  explicit Workload(DType low) : low_(low) {}

  void BiasGelu() {
    const Value x = Input(low_, {16384, 4096});
    const Value y = Wide(Do(Op::kAdd, {x, Spread(Input(low_, {4096}), x, {1})}));
    const Value erf = Do(Op::kErf, {Do(Op::kMul, {y, Like(y, std::sqrt(0.5))})});
    const Value half = Do(Op::kMul, {y, Like(y, 0.5)});
    g_.Output(Low(Do(Op::kMul, {half, Do(Op::kAdd, {erf, Like(y, 1)})})));
  }

  void RmsNormResidual() {
    const Value x = Input(low_, {16384, 4096});
    const Value total = Do(Op::kAdd, {x, Input(low_, {16384, 4096})});
    const Value wide = Wide(total);
    const Value sum = g_.Reduce(Reduction::kSum, Do(Op::kMul, {wide, wide}), {1});
    const Value mean = Do(Op::kDiv, {sum, Like(sum, 4096)});
    const Value scale = Do(Op::kRsqrt, {Do(Op::kAdd, {mean, Like(mean, 1e-6)})});
    const Value normed = Low(Do(Op::kMul, {wide, Spread(scale, x, {0})}));
    g_.Output(Do(Op::kMul, {Spread(Input(low_, {4096}), x, {1}), normed}));
    g_.Output(total);
  }

  void MaskedSoftmax() {
    const Value x = Input(low_, {16, 16, 512, 512});
    const Value mask = Spread(Input(kBool, {512, 512}), x, {2, 3});
    const Value y =
        Wide(Do(Op::kSelect, {mask, Like(x, -INFINITY), Do(Op::kMul, {x, Like(x, 0.125)})}));
    const auto over_rows = [&](Reduction reduction, Value v) {
      return Spread(g_.Reduce(reduction, v, {3}), x, {0, 1, 2});
    };
    const Value e = Do(Op::kExp, {Do(Op::kSub, {y, over_rows(Reduction::kMax, y)})});
    g_.Output(Low(Do(Op::kDiv, {e, over_rows(Reduction::kSum, e)})));
  }

  void PermuteReshapeAdd() {
    const Value a = Input(low_, {64, 12, 4096, 8});
    const Value sum = Do(Op::kAdd, {a, Input(low_, {64, 12, 4096, 8})});
    const Value c = Input(low_, {4096, 64, 96});
    g_.Output(Do(Op::kAdd, {c, g_.Reshape(g_.Permute(sum, {2, 0, 1, 3}), g_.shape(c))}));
  }

  absl::StatusOr<std::vector<PlannedLaunch>> Plan() const {
    return PlanLaunches(g_, {.inputs = inputs_});
  }

 private:
  Value Input(DType dtype, const Sizes& sizes) {
    inputs_.push_back({dtype, sizes, RowMajorStrides(sizes)});
    return g_.Input(dtype, Shape(sizes.begin(), sizes.end()));
  }
  Value Do(Op op, std::vector<Value> operands) { return g_.Pointwise(op, std::move(operands)); }
  Value Wide(Value x) { return g_.Cast(x, kF32); }
  Value Low(Value x) { return g_.Cast(x, low_); }
  Value Spread(Value x, Value like, Dims dims) {
    return g_.Broadcast(x, g_.shape(like), std::move(dims));
  }
  Value Like(Value x, double value) {
    return Spread(g_.Constant(Literal::FromDouble(g_.dtype(x), value)), x, {});
  }

  DType low_;
  Graph g_;
  std::vector<Tensor> inputs_;
};

struct Entry {
  const char* name;
  void (Workload::*write)();
};

constexpr Entry kWorkloads[] = {{"bias_gelu", &Workload::BiasGelu},
                                {"rms_norm_residual", &Workload::RmsNormResidual},
                                {"masked_softmax", &Workload::MaskedSoftmax},
                                {"permute_reshape_add", &Workload::PermuteReshapeAdd}};

absl::StatusOr<CompiledKernel> Compile(const Entry& entry, DType low, const std::string& target) {
  Workload workload(low);
  (workload.*entry.write)();
  const std::vector<PlannedLaunch> launches = workload.Plan().value();
  EXPECT_EQ(launches.size(), 1);
  const std::string kernel = Serialize(launches[0].kernel);
  const absl::StatusOr<std::string> variant =
      Cuda().Select(target, kernel, launches[0].symbols, launches[0].alignments);
  if (!variant.ok()) return variant.status();
  return Cuda().Compile(target, kernel, *variant, /*with_source=*/true);
}

TEST(Workloads, UseWideAccessesAndDoNotSpill) {
  for (const Entry& entry : kWorkloads) {
    for (DType low : {kF32, kBF16}) {
      for (const char* target : {"sm_80", "sm_90", "sm_100"}) {
        const std::string label = absl::StrCat(entry.name, " ", Name(low), " ", target);
        SCOPED_TRACE(label);
        const absl::StatusOr<CompiledKernel> compiled = Compile(entry, low, target);
        ASSERT_EQ(compiled.status(), absl::OkStatus());
        std::cout << label << ": " << absl::StrReplaceAll(compiled->report, {{"\n", " "}}) << "\n";
        EXPECT_THAT(compiled->report,
                    AllOf(HasSubstr("spill_bytes=0\n"), ContainsRegex("registers=[1-9]")));

        // The cubin holds its PTX. Only the mask, of one byte an element, may have narrow loads.
        const std::string ptx = absl::StrReplaceAll(compiled->artifact, {{{"\0", 1}, "\n"}});
        const auto has = [&](const char* pattern) {
          return testing::Value(ptx, ContainsRegex(pattern));
        };
        EXPECT_TRUE(has(R"(ld\.global\.nc\.v4\.[buf]32)"));
        EXPECT_TRUE(has(R"(st\.global\.v4\.[buf]32)"));
        EXPECT_FALSE(has(R"(st\.global\.([buf]|v2\.[buf](16|32)))"));
        EXPECT_FALSE(has(R"(ld\.global(\.nc)?\.(f32|[bu]16|[bu]8))"));
        EXPECT_FALSE(has(R"((div|rem)\.[su](32|64))"));
      }
    }
  }
}

TEST(Targets, GoBackToTuring) {
  EXPECT_EQ(Compile(kWorkloads[2], kBF16, "sm_75").status(), absl::OkStatus());
}

TEST(Targets, ThatAreUnknownAreExplained) {
  EXPECT_THAT(Compile(kWorkloads[0], kF32, "gfx942").status().ToString(),
              HasSubstr("\"gfx942\" is not a CUDA target"));
  EXPECT_THAT(Compile(kWorkloads[0], kF32, "sm_12").status().ToString(),
              AllOf(HasSubstr("cannot compile for sm_12"), HasSubstr("sm_90")));
}

TEST(Driver, ThatIsMissingMeansNoDevicesAndAReason) {
  if (dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "this machine has a driver";
  EXPECT_THAT(Cuda().Devices().status().ToString(),
              AllOf(HasSubstr("no NVIDIA driver was found"), HasSubstr("libcuda.so.1")));
  EXPECT_THAT(Cuda().Fingerprint().value(), HasSubstr("NVRTC"));
}

}  // namespace
}  // namespace crossfuse
