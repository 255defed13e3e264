// Products in tiles, on the simulator: their results, and what its counters and ptxas say of them.
// CMake runs this for each generation of GPU that takes another path.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/harness.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/planning.h"
#include "dialect.h"

namespace crossfuse::test {
namespace {

using absl::StrCat;
using absl::Substitute;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

int Architecture() {
  const char* const text = std::getenv("CROSSFUSE_SIMULATE_CUDA_ARCH");
  return text == nullptr ? 90 : std::atoi(text);
}
bool HasUnits() { return Architecture() >= 80; }

Plugin& Cuda() { return *LoadPlugin(CUDA_PLUGIN).value(); }

// The graph's one kernel.
Case Plan(const std::string& graph, int units = 2, Numerics numerics = {},
          int architecture = Architecture()) {
  const std::string target = StrCat("sm_", architecture, ",units=", units);
  const conformance::Case c = conformance::ParseCases("crossfuse 1\n" + graph, "t").value()[0];
  const auto arguments = conformance::LayOutArguments(c, c.rounds[0]).value();
  const std::vector<PlannedLaunch> launches =
      PlanLaunches(c.graph, arguments.View(), {.numerics = numerics}, &Cuda(), target).value();
  EXPECT_EQ(launches.size(), 1) << graph;
  return {launches[0].kernel, launches[0].symbols, target};
}

// x is [m, k] and w is [n, k], in these orders of memory.
std::string Linear(absl::string_view type, int m, int n, int k, absl::string_view x_order = "0,1",
                   absl::string_view w_order = "0,1") {
  const absl::string_view sums = type == "i8" ? "i32" : type == "f64" ? "f64" : "f32";
  return Substitute(R"(x = input $0[$1, $3]
w = input $0[$2, $3]
#! input x order=$4
#! input w order=$5
output contract(x, w, $6, [[1], [1]]))",
                    type, m, n, k, x_order, w_order, sums);
}

// `weight` is made of the packed bytes p, and of a scale s and a zero point z for each 64 terms.
std::string Quantized(absl::string_view type, absl::string_view bytes, int per_byte,
                      absl::string_view codes, absl::string_view weight, int m, int n, int k) {
  return Substitute(R"(x = input $0[$3, $5]
p = input $1[$4, $6, $2, 1]
scale = input $0[$4, $6]
zero = input $0[$4, $6]
q = cast(reshape($7, [$4, $6, 64]), $0)
s = broadcast(scale, [$4, $6, 64], [0, 1])
z = broadcast(zero, [$4, $6, 64], [0, 1])
output contract(x, reshape($8, [$4, $5]), f32, [[1], [1]]))",
                    type, bytes, 64 / per_byte, m, n, k, k / 64, codes, weight);
}
constexpr char kNibbles[] = "cat([and(p, 15), shr(p, 4)], 3)";

std::string Convolution(int batch, int side, int channels) {
  return Substitute(R"(x = input bf16[$0, $1, $1, $2]
w = input bf16[$2, 3, 3, $2]
p = window(window(pad(x, 0, [0, 1, 1, 0], [0, 1, 1, 0]), 1, $1, 3), 2, $1, 3)
output max(contract(p, w, bf16, [[4, 5, 3], [1, 2, 3]]), 0))",
                    batch, side, channels);
}

std::string Gate(int m, int n, int k) {
  return Substitute(R"(x = input bf16[$0, $2]
up = input i8[$1, $2]
gate = input i8[$1, $2]
y = input f32[$0, $1]
g = max(contract(x, cast(gate, bf16), f32, [[1], [1]]), 0)
update y = add(y, mul(g, contract(x, cast(up, bf16), f32, [[1], [1]]))))",
                    m, n, k);
}

std::string Select(const Case& c) {
  const std::vector<int32_t> aligned(c.kernel.buffers.size(), 64);
  return Cuda().Select(c.target, Serialize(c.kernel), c.symbols, aligned).value();
}

// The simulator's counters, added over a launch's device kernels.
class Counters {
 public:
  explicit Counters(const Case& c) {
    const std::string path = testing::TempDir() + "tiles" + std::to_string(getpid());
    setenv("CROSSFUSE_SIMULATE_PROFILE", path.c_str(), 1);
    variant = Launch(c).value().variant;
    unsetenv("CROSSFUSE_SIMULATE_PROFILE");
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) records_.push_back(line);
    unlink(path.c_str());
    EXPECT_FALSE(records_.empty());
  }

  int64_t operator()(const std::string& key, const std::string& within = "version") const {
    int64_t sum = 0;
    for (const std::string& record : records_) {
      const size_t at = record.find('"' + key + "\":", record.find('"' + within + '"'));
      sum += std::stoll(record.substr(at + key.size() + 3));
    }
    return sum;
  }

  std::string variant;

 private:
  std::vector<std::string> records_;
};

// The formulas are those of the PTX manual's "Matrix Fragments for mma.m16n8k*".
TEST(MatrixUnits, AreThoseOfThePtxManual) {
  const auto place = [](const simt::Distribution& d, int lane, int element) {
    simt::Offset at;
    for (int bit = 0; bit < d.threads.size(); ++bit)
      at = at + (lane >> bit & 1 ? d.threads[bit] : simt::Offset{});
    for (int bit = 0; bit < d.elements.size(); ++bit)
      at = at + (element >> bit & 1 ? d.elements[bit] : simt::Offset{});
    return std::pair(at.row, at.column);
  };
  EXPECT_TRUE(cuda::MatrixUnits(75).empty());
  ASSERT_EQ(cuda::MatrixUnits(80).size(), 7);
  for (const simt::MatrixUnit& unit : cuda::MatrixUnits(80)) {
    ASSERT_EQ(32 << unit.a.elements.size(), unit.m * unit.k);
    ASSERT_EQ(32 << unit.b.elements.size(), unit.n * unit.k);
    ASSERT_EQ(32 << unit.sums.elements.size(), unit.m * unit.n);
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane >> 2, own = lane % 4;
      for (int i = 0; i < unit.k / 2; ++i) {
        const std::pair a =
            unit.k == 8    ? std::pair(i == 0 || i == 2 ? group : group + 8, i < 2 ? own : own + 4)
            : unit.k == 16 ? std::pair(i < 2 || (i >= 4 && i < 6) ? group : group + 8,
                                       own * 2 + (i & 1) + (i < 4 ? 0 : 8))
                           : std::pair(i < 4 || (i >= 8 && i < 12) ? group : group + 8,
                                       own * 4 + (i & 3) + (i < 8 ? 0 : 16));
        EXPECT_EQ(place(unit.a, lane, i), a) << unit.name;
      }
      for (int i = 0; i < unit.k / 4; ++i) {
        const int term = unit.k == 8    ? (i == 0 ? own : own + 4)
                         : unit.k == 16 ? own * 2 + (i & 1) + (i < 2 ? 0 : 8)
                                        : own * 4 + (i & 3) + (i < 4 ? 0 : 16);
        EXPECT_EQ(place(unit.b, lane, i), std::pair(group, term)) << unit.name;
      }
      for (int i = 0; i < 4; ++i) {
        EXPECT_EQ(place(unit.sums, lane, i),
                  std::pair(i < 2 ? group : group + 8, own * 2 + (i & 1)));
      }
    }
  }
}

TEST(Tiles, TakeEachTypeInEachOrder) {
  for (const auto& [type, x, w] : {std::tuple("f16", "0,1", "0,1"),
                                   {"bf16", "1,0", "1,0"},
                                   {"f32", "0,1", "1,0"},
                                   {"f64", "1,0", "0,1"},
                                   {"i8", "0,1", "0,1"},
                                   {"i8", "1,0", "1,0"}}) {
    const Case c = Plan(Linear(type, 48, 24, 80, x, w));
    EXPECT_THAT(Check(c), HasSubstr("tiles"));
    const bool on_units = HasUnits() && type != std::string("f32") && type != std::string("f64");
    EXPECT_EQ(Counters(c)("tensor_core_products") > 0, on_units) << type;
  }
}

TEST(Tiles, UseTf32OnlyWhereAllowed) {
  for (const char* order : {"0,1", "1,0"}) {
    for (const Numerics numerics : {Numerics{.fast = true}, Numerics{.tf32 = true}}) {
      Case c = Plan(Linear("f32", 32, 16, 24, order, order), 2, numerics);
      Check(c);
      c.inputs = MakeInputs(c);
      std::ranges::fill(c.inputs[0], 1 + 0x1p-11 + 0x1p-12);
      std::ranges::fill(c.inputs[1], 1);
      const bool rounds = numerics.tf32 && HasUnits();
      EXPECT_THAT(Launch(c).value().after[2],
                  testing::Each(24 * (1 + (rounds ? 0x1p-10 : 0x1p-11 + 0x1p-12))));
    }
  }
}

TEST(Tiles, SplitTheTermsInAFixedOrder) {
  for (const std::string& graph :
       {Linear("bf16", 20, 18, 1100), Gate(12, 24, 2048), Linear("f64", 9, 17, 333)}) {
    Case c = Plan(graph);
    const std::string key = Select(c);
    for (const bool cluster : {false, true}) {
      if (cluster && Architecture() < 90) continue;
      c.variant = StrCat(key, " split=4 cluster=", cluster);
      Check(c);
      EXPECT_EQ(Launch(c).value().device_kernels, cluster ? 1 : 2);
    }
  }
  // With many units and few tiles, the chooser splits. The order of the blocks changes no bit.
  Case c = Plan(Linear("f32", 16, 16, 8192), 100);
  c.inputs = MakeInputs(c);
  for (double& x : c.inputs[0]) x = std::sin(x + 1);
  const Outcome first = Launch(c).value();
  EXPECT_THAT(first.variant, HasSubstr("split="));
  setenv("CROSSFUSE_SIMULATE_CUDA_SEED", "7", 1);
  EXPECT_EQ(Launch(c).value().after, first.after);
  unsetenv("CROSSFUSE_SIMULATE_CUDA_SEED");
}

// Each row of x picks one term, so that the results are the weights themselves.
TEST(Tiles, UnpackWeightsToTheBitsOfTheirOps) {
  const struct {
    const char* bytes;
    int per_byte;
    const char *codes, *weight;
  } forms[] = {{"i8", 1, "p", "mul(q, s)"},
               {"u8", 1, "p", "add(mul(sub(q, 3), s), z)"},
               {"u8", 2, kNibbles, "mul(sub(q, z), s)"},
               {"i8", 2, "cat([shr(shl(p, 4), 4), sub(shr(p, 4), 5)], 3)", "sub(z, q)"},
               {"u8", 2, kNibbles,
                "cast(fma(sub(cast(q, f32), 8), mul(cast(s, f32), 1.1), cast(z, f32)), $T)"},
               {"i8", 1, "add(p, 100)", "q"}};  // It wraps.
  std::minstd_rand random(1);
  for (const char* type : {"f16", "bf16"}) {
    for (const auto& [bytes, per_byte, codes, weight] : forms) {
      Case c = Plan(Quantized(type, bytes, per_byte, codes,
                              absl::StrReplaceAll(weight, {{"$T", type}}), 32, 48, 128));
      c.inputs = MakeInputs(c);
      for (int buffer = 0; buffer + 1 < c.inputs.size(); ++buffer) {
        const DType dtype = c.kernel.buffers[buffer].dtype;
        std::vector<double>& data = c.inputs[buffer];
        for (size_t i = 0; i < data.size(); ++i) {
          const double byte = static_cast<double>(random() % 256);
          data[i] = !IsFloat(dtype) ? byte - (dtype == DType::kI8 ? 128 : 0)
                    : data.size() == 32 * 128
                        ? i % 128 == i / 128 * 37 % 128
                        : std::ldexp(byte - 100.3, -static_cast<int>(random() % 24));
        }
      }
      EXPECT_EQ(absl::StrContains(Check(c), " direct"), HasUnits()) << codes;
    }
  }
}

TEST(Tiles, TakeWideIndicesAndAnyAlignment) {
  Case c = Plan(Convolution(1, 5, 16));
  c.variant = Select(c) + " wide split=2 cluster=0";
  Check(c);
  c = Plan(Gate(9, 33, 96));
  c.misalignment = 1;
  EXPECT_THAT(Check(c), AllOf(HasSubstr("tiles"), Not(HasSubstr("16,"))));
}

TEST(Tiles, CoverTheGridInBands) {
  Case c = Plan(
      "symbol m\nsymbol n\n#! let m=150 n=20\nx = input bf16[2, m, 16]\n"
      "w = input bf16[2, 16, n]\noutput matmul(x, w)");
  c.variant = Select(c) + " m=16 n=8 warps_m=1 warps_n=1 threads=128 depth=64";
  Check(c);
}

TEST(Tiles, OfSiblingsShareADeviceKernel) {
  std::string graph = "x = input bf16[16, 4096]\n";
  for (const auto& [name, n] : {std::pair("q", 4096), {"k", 1024}, {"v", 1024}}) {
    graph += Substitute(
        "$0 = input i8[$1, 4096]\noutput contract(x, cast($0, bf16), bf16, [[1], [1]])\n", name, n);
  }
  const Case c = Plan(graph, 132, {}, 90);
  const std::string source = Cuda().Compile(c.target, Serialize(c.kernel), Select(c), true)->source;
  EXPECT_THAT(source, AllOf(HasSubstr("crossfuse_0"), Not(HasSubstr("crossfuse_1")))) << Select(c);
}

TEST(Tuning, EveryCandidateAgrees) {
  Case c = Plan(Linear("bf16", 70, 40, 136));
  const std::vector<std::string> keys = Candidates(c);
  EXPECT_GE(keys.size(), 6);
  for (const std::string& key : keys) {
    c.variant = key;
    Check(c);
  }
}

TEST(Tuning, AKeyThatDoesNotFitIsRefused) {
  Case c = Plan(Linear("bf16", 64, 32, 64));
  const std::string key = Select(c);
  for (const char* change :
       {" depth=2", " warps_m=16", " m=8 warps_m=2", " operand_lanes=8", " operand_widths=8",
        " operand_widths=16,8", " direct operand_down=1,1", " n=4", " stages=1"}) {
    c.variant = key + change;
    EXPECT_EQ(Launch(c).status().code(), absl::StatusCode::kInvalidArgument) << change;
  }
}

TEST(Counters, ShowNoBankConflicts) {
  for (const Case& c :
       {Plan(Linear("bf16", 256, 128, 128), 1), Plan(Linear("f16", 64, 64, 128, "1,0", "1,0")),
        Plan(Linear("f32", 128, 128, 32, "0,1", "1,0"), 1),
        Plan(Linear("f32", 64, 64, 64, "0,1", "1,0"), 1, {.tf32 = true}),
        Plan(Linear("i8", 64, 64, 256)), Plan(Convolution(1, 8, 64)),
        Plan(Quantized("bf16", "u8", 2, kNibbles, "mul(q, s)", 64, 64, 256))}) {
    const Counters counters(c);
    EXPECT_GT(counters("shared_requests"), 0);
    EXPECT_EQ(counters("bank_conflicts"), 0) << counters.variant;
    EXPECT_EQ(counters("stack_bytes"), 0) << counters.variant;
  }
}

// The sums of a vector are 4, 8 or 16 bytes.
TEST(Counters, ShowNoBankConflictsBetweenTheBlocksOfACluster) {
  if (Architecture() < 90) GTEST_SKIP() << "it has no clusters";
  for (const auto& [type, n] : {std::pair("bf16", 17), {"bf16", 18}, {"bf16", 20}, {"f64", 17}}) {
    Case c = Plan(Linear(type, 20, n, 256));
    c.variant = Select(c) + " split=2 cluster=1";
    EXPECT_EQ(Counters(c)("bank_conflicts"), 0) << c.variant;
  }
}

TEST(Counters, ShowThatQuantizedWeightsAreReadOnceAndNeverStored) {
  if (!HasUnits()) GTEST_SKIP() << "FMA tiles leave it to the cache to join their narrow loads";
  constexpr int64_t kN = 128, kK = 2048, kSector = 32;
  for (const auto& [rows, per_byte] : {std::pair(16, 1), {32, 2}}) {
    const Counters counters(Plan(Quantized("bf16", "u8", per_byte, per_byte == 1 ? "p" : kNibbles,
                                           "sub(q, 8)", rows, kN, kK),
                                 1));
    EXPECT_EQ(counters("bank_conflicts"), 0) << counters.variant;
    EXPECT_EQ(counters("sectors", "written") * kSector, rows * kN * 4) << counters.variant;
    const int64_t of_x = counters("blocks") * rows * kK * 2;
    EXPECT_EQ(counters("sectors", "read") * kSector - of_x, kN * kK / per_byte) << counters.variant;
  }
}

// At their real sizes, for the oldest and the newest GPUs and those between.
TEST(Compiler, SpillsInNoProduct) {
  const std::string graphs[] = {
      Linear("bf16", 4096, 4096, 4096),
      Linear("f32", 2048, 2048, 2048),
      Quantized("bf16", "u8", 2, kNibbles, "mul(sub(q, z), s)", 32, 14336, 4096),
      Gate(16, 14336, 4096),
      Convolution(32, 28, 128),
      Linear("bf16", 64, 64, 1000000, "1,0", "1,0")};
  for (const int architecture : {75, 90, 120}) {
    for (const std::string& graph : graphs) {
      const Case c = Plan(graph, 100, {}, architecture);
      const std::string key = Select(c);
      EXPECT_THAT(key, HasSubstr("tiles"));
      const auto compiled = Cuda().Compile(c.target, Serialize(c.kernel), key, false);
      ASSERT_TRUE(compiled.ok()) << compiled.status();
      EXPECT_THAT(compiled->report, HasSubstr("spill_bytes=0\n")) << c.target << " " << key;
    }
  }
}

// A kernel that `select` refused would be expanded into sums of products, and still be right.
TEST(Chooser, RefusesNoProductOfTheSuite) {
  const std::vector<conformance::Case> cases =
      conformance::BuiltInCases(conformance::Tier::kFull).value();
  int products = 0;
  for (const conformance::Case& c : cases) {
    const auto is_in = [&](const char* file) { return absl::StartsWith(c.name, file); };
    if (!(is_in("ops/contract") || is_in("ops/matmul") || is_in("fusion/con"))) continue;
    for (const conformance::Round& round : c.rounds) {
      const auto arguments = conformance::LayOutArguments(c, round).value();
      const auto launches = PlanLaunches(c.graph, arguments.View(), {}, &Cuda());
      ASSERT_TRUE(launches.ok()) << c.name << ": " << launches.status();
      for (const PlannedLaunch& launch : *launches) {
        if (std::ranges::none_of(launch.kernel.sections, HasDot) ||
            absl::StrContains(c.name, "attention"))
          continue;
        ++products;
        for (const char* target : {"sm_75", "sm_80", "sm_90"}) {
          const auto key =
              Cuda().Select(target, Serialize(launch.kernel), launch.symbols, launch.alignments);
          EXPECT_TRUE(key.ok()) << c.name << " on " << target << ": " << key.status();
        }
      }
    }
  }
  EXPECT_GT(products, 800);
}

TEST(ThinDots, BecomeMapsOrRows) {
  const std::string windows = "x = input bf16[300, 16]\np = window(x, 0, 298, 3)\n";
  EXPECT_THAT(Check(Plan(windows + "w = input bf16[3, 16]\n"
                                   "y = contract(p, w, f32, [[2], [0]], batch=[[1], [1]])\n"
                                   "output materialize(y, [1, 16])")),
              HasSubstr("; map"));
  EXPECT_THAT(Check(Plan(windows + "e = input bf16[298, 16]\n"
                                   "output contract(p, e, f32, [[0], [0]], batch=[[1], [1]])")),
              Not(HasSubstr("tiles")));
}

}  // namespace
}  // namespace crossfuse::test
