// Autotuning on the simulated GPU. Its times mean nothing, so whatever wins must be right.
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "core/graphs.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "crossfuse/internal/planning.h"
#include "runtime/abi_call.h"

namespace crossfuse::test {
namespace {

using testing::HasSubstr;

Device* Gpu() { return FindDevice("cuda:0").value(); }

// The CUDA plugin, as a device of its own whose `select` and `candidates` a test directs.
class Directed {
 public:
  static inline std::string forced;  // If not empty, the variant of every kernel.

  static Device* Get() {
    static Device* const device = [] {
      xf_plugin table = Gpu()->plugin().table();
      table.name = (new std::string(absl::StrCat("directed", getpid())))->c_str();
      table.select = [](const xf_select_args* args, const xf_sink* key, const xf_sink* error) {
        if (forced.empty()) return Gpu()->plugin().table().select(args, key, error);
        key->write(key->context, forced.data(), forced.size());
        return xf_code{XF_OK};
      };
      table.extension = [](const char* name, uint32_t version) {
        const bool hidden = absl::string_view(name) == XF_EXTENSION_TUNING;
        return hidden ? nullptr : Gpu()->plugin().table().extension(name, version);
      };
      return (new Plugin(table, Gpu()->plugin().path()))->Devices().value()[0];
    }();
    return device;
  }
};

// The parameters are a kind of schedule, and a graph of one kernel that gets it.
class Neighbours : public testing::TestWithParam<std::pair<const char*, const char*>> {
 protected:
  void SetUp() override {
    const auto launches = PlanLaunches(graph_, {inputs_}, {}, &plugin_, Gpu()->target()).value();
    ASSERT_EQ(launches.size(), 1);
    launch_ = launches[0];
    bytes_ = Serialize(launch_.kernel);
    origin_ = plugin_.Select(Gpu()->target(), bytes_, launch_.symbols, launch_.alignments).value();
    ASSERT_THAT(origin_, HasSubstr(GetParam().first));
  }
  void TearDown() override { Directed::forced.clear(); }

  // Checks the results of those that compile, and counts them.
  int RunAll(const std::set<std::string>& keys) const {
    EXPECT_FALSE(keys.contains(origin_));
    int ran = 0;
    for (const std::string& key : keys) {
      SCOPED_TRACE(key);
      Directed::forced = key;
      const auto program =
          Program::Create(graph_, Directed::Get(), {.offload = true, .library = false});
      if (!(*program)->Run({inputs_}).ok() &&
          !plugin_.Compile(Gpu()->target(), bytes_, key, false).ok()) {
        continue;
      }
      ExpectSameAsReference(**program, inputs_);
      ++ran;
    }
    return ran;
  }

  const Graph graph_ = Parse(GetParam().second);
  const std::vector<Tensor> inputs_ = InputsOf(graph_);
  const Plugin& plugin_ = Gpu()->plugin();
  PlannedLaunch launch_;
  std::string bytes_, origin_;
};

TEST_P(Neighbours, ThatCompileAreRight) {
  std::set<std::string> keys;
  const xf_sink sink{&keys, [](void* set, const void* data, size_t size) {
                       static_cast<decltype(keys)*>(set)->emplace(static_cast<const char*>(data),
                                                                  size);
                     }};
  const xf_select_args args{sizeof(args), Gpu()->target().c_str(), Bytes(bytes_),
                            launch_.symbols.data(), launch_.alignments.data()};
  const auto* tuning = FindExtension<xf_tuning_extension>(plugin_.table(), XF_EXTENSION_TUNING);
  ASSERT_EQ(tuning->neighbours(&args, Bytes(origin_), &sink, nullptr), XF_OK);
  EXPECT_GE(RunAll(keys), 2);
}

TEST_P(Neighbours, WithFewerRegistersAreRight) {
  const std::vector<std::string> keys = simt::LeanerVariants(launch_.kernel, origin_).value();
  EXPECT_GE(RunAll({keys.begin(), keys.end()}), 1);
}

TEST_P(Neighbours, ReplaceAVariantOnlyIfTheyEndItsSpills) {
  const auto leaner = [&](const std::string& key) {
    return simt::LeanerVariants(launch_.kernel, key).value();
  };
  // The compiler is a table of spills, and its binary is the key.
  const auto compiled = [&](const std::map<std::string, int64_t>& spills) {
    const auto compile = [&](absl::string_view variant) -> absl::StatusOr<plugin::Compiled> {
      const auto known = spills.find(std::string(variant));
      if (known == spills.end()) return absl::UnimplementedError("refused");
      return plugin::Compiled{.artifact = known->first, .report = {{"spill_bytes", known->second}}};
    };
    return simt::CompileWithoutSpills(launch_.kernel, origin_, compile).value().artifact;
  };
  const std::string first = leaner(origin_).at(0), second = leaner(first).back();
  EXPECT_EQ(compiled({{origin_, 0}, {first, 0}}), origin_);
  EXPECT_EQ(compiled({{origin_, 64}, {first, 0}}), first);
  EXPECT_EQ(compiled({{origin_, 64}, {first, 8}, {second, 0}}), second);
  EXPECT_EQ(compiled({{origin_, 64}, {first, 8}, {second, 4}}), origin_);
}

INSTANTIATE_TEST_SUITE_P(Products, Neighbours,
                         testing::Values(std::pair("tiles", R"(a = input f16[70, 136]
                                          b = input f16[136, 40]
                                          output matmul(a, b))"),
                                         std::pair("gemv", R"(a = input f32[2, 1100]
                                         b = input f32[40, 1100]
                                         output matmul(a, permute(b, [1, 0])))")));
// These are slow to compile, so only `scripts/test --full` runs them.
INSTANTIATE_TEST_SUITE_P(DISABLED_Attention, Neighbours, testing::Values(std::pair("attention", R"(
    q = input f32[37, 16]
    k = input f32[150, 16]
    v = input f32[150, 16]
    output softmax_contract(mul(contract(q, k, f32, [[1], [1]]), 0.0625), v))")));

TEST(Plans, AreTimedOnceForEachClassOfProductsAndUpdateOnce) {
  const auto run = [] {
    const Graph graph = Parse(R"(
        a = input f32[40, 32]
        b = input f32[32, 36]
        few = input f32[4, 128]
        wide = input f32[128, 72]
        total = input f32[40, 36]
        update total = add(total, matmul(a, b))
        output matmul(few, wide))");
    setenv("CROSSFUSE_CACHE_DIR", "", 1);
    setenv("CROSSFUSE_LOG", "tuning", 1);
    for (int time = 0; time < 2; ++time) {
      const auto program =
          Program::Create(graph, Directed::Get(), {.offload = true, .autotune = true});
      ExpectSameAsReference(**program, InputsOf(graph));
    }
    std::_Exit(testing::Test::HasFailure());
  };
  // The log's topics are read once, so it takes a process of its own.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto lines = [](const std::string& text) {
    return std::vector<std::string>(absl::StrSplit(text, '\n', absl::SkipEmpty()));
  };
  const auto timed = [](const char* operand) {
    return testing::AllOf(HasSubstr(operand),
                          testing::ContainsRegex("generated_us=.* library_us=.* chosen="));
  };
  EXPECT_EXIT(
      run(), testing::ExitedWithCode(0),
      testing::Matcher<const std::string&>(testing::ResultOf(
          lines, testing::UnorderedElementsAre(timed("f32[40, 32]"), timed("f32[4, 128]")))));
}

}  // namespace
}  // namespace crossfuse::test
