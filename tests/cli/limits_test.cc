// The command with little memory, and with large or hostile files.
#include "absl/base/config.h"
#include "absl/strings/str_replace.h"
#include "command.h"

namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

std::string Repeat(std::string text, size_t times) {
  const size_t length = text.size() * times;
  while (text.size() < length) text += text;
  return text.substr(0, length);
}

// A graph in which v1, v2... follow from v0 by the steps in turn. In a step, V stands for the value
// before, and LEFT for the number of steps that are left.
std::string Chain(const std::string& input, int length, const std::vector<std::string>& steps) {
  std::string text = absl::StrCat("crossfuse 1\nsymbol n\nv0 = input ", input, "\n");
  for (int i = 0; i < length; ++i) {
    const std::string step = absl::StrReplaceAll(
        steps[i % steps.size()], {{"V", absl::StrCat("v", i)}, {"LEFT", absl::StrCat(length - i)}});
    absl::StrAppend(&text, "v", i + 1, " = ", step, "\n");
  }
  return absl::StrCat(text, "output neg(v", length, ")\n");
}

class LimitsTest : public CommandTest {
 protected:
  void SetUp() override {
    CommandTest::SetUp();
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    GTEST_SKIP() << "the sanitizer cannot start under a limit on memory";
#endif
    before_ = "ulimit -d 200000; ulimit -s 8192;";
  }
};

TEST_F(LimitsTest, PlanningNeedsNoMemoryForTensors) {
  Write("g.xf", R"(crossfuse 1
x = input f32[32768, 32768]
output neg(slice(permute(pad(x, 0, [1, 1], [0, 0]), [1, 0]), [1, 1], [2, 1], [16384, 32768]))
)");
  Run("compile g.xf", 0);
  EXPECT_THAT(Run("explain g.xf --source", 0), EndsWith("least possible is 4.0 GiB\n"));

  Write("g.xf", "crossfuse 1\nsymbol n\nx = input u8[n]\noutput neg(x)\n");
  Write("x.npy", Npy("{'descr': '|u1', 'shape': (1073741824,)}", ""));
  std::filesystem::resize_file(folder_ + "/x.npy", 128 + (1 << 30));
  EXPECT_THAT(Run("explain g.xf -i x.npy", 0), EndsWith("least possible is 2.0 GiB\n"));
  std::filesystem::resize_file(folder_ + "/x.npy", int64_t{5} << 30);
  EXPECT_THAT(Run("run g.xf -i x.npy", 2), HasSubstr("larger than 4096 MiB"));
}

TEST_F(LimitsTest, LackOfMemoryIsNotAWrongResult) {
  // The run fits, and then the judge's tensors do not, or its containers.
  for (const char* body : {"x = input u8[40000000]\noutput neg(x)",
                           "output reduce(sum, broadcast(f32(1), [20000000]), [0])"}) {
    Write("g.xf", absl::StrCat("crossfuse 1\n", body));
    Write("known", "fail g anything\n");
    Run("run g.xf --repeat 1", 2);
    EXPECT_THAT(Run("conformance g.xf --expectations known --junit r.xml", 2),
                HasSubstr("OUT OF MEMORY g"));
    EXPECT_THAT(Read("r.xml"), HasSubstr(R"(failures="0" errors="1")"));
    EXPECT_THAT(Run("reduce g.xf", 2), Not(HasSubstr("reduced")));
  }
}

TEST_F(LimitsTest, ThreadsNeedMemoryToo) {
  before_ = "ulimit -d 200000; ulimit -s 300000;";  // No stack fits but the first.
  Write("g.xf", "crossfuse 1\nx = input f32[500000]\noutput exp(x)\n");
  EXPECT_THAT(Run("run g.xf --repeat 1", 0), HasSubstr("agrees"));
  EXPECT_THAT(Run("conformance --quick -k concurrent_launches", 2), HasSubstr("start a thread"));
}

TEST_F(LimitsTest, JsonIsReadWithoutATree) {
  Write("g.xf", "crossfuse 1\nx = input u8[0]\noutput neg(x)\n");
  for (const auto& [json, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {R"({"__metadata__":)" + Repeat("[", 10000000), "nested more than 64"},
           {R"({"__metadata__":[)" + Repeat("{},", 3000000), "unexpected end"}}) {
    Write("r.json", json);
    EXPECT_THAT(Run("conformance --merge r.json --html page", 2), HasSubstr(cause));
    Write("x", Safetensors(json, ""));
    EXPECT_THAT(Run("run g.xf -i x", 2), HasSubstr(cause));
  }
}

TEST_F(LimitsTest, LongTextIsReadLineByLine) {
  Write("g.xf", "crossfuse 1\n#! for T in " + Repeat("a ", 15000000));
  EXPECT_THAT(Run("conformance g.xf", 2), HasSubstr("g.xf:2:1: a directive has more than"));
  Write("g.xf", "crossfuse 1\n");
  Write("known", Repeat("\n", 30000000));
  Run("conformance g.xf --expectations known", 0);
}

TEST_F(LimitsTest, LongChainsOfOneKindTakeOneLaunch) {
  for (const auto& [input, step] : std::initializer_list<std::pair<const char*, const char*>>{
           {"f32[20001]", "slice(V, [1], [1], [LEFT])"},
           {"f32[8]", "slice(V, [7], [-1], [8])"},
           {"f32[8]", "pad(V, 0, [1], [2])"}}) {
    Write("g.xf", Chain(input, 20000, {step}));
    EXPECT_THAT(Run("explain g.xf", 0), HasSubstr("\n1 launch, moving"));
    Run("compile g.xf", 0);
  }
}

TEST_F(LimitsTest, LongMixedChainsCompile) {
  Write("g.xf",
        Chain("f32[8, 8]", 20000, {"permute(V, [1, 0])", "slice(V, [7, 0], [-1, 1], [8, 8])"}));
  Run("compile g.xf", 0);
  Write("g.xf", Chain("f32[6, 10]", 2000, {"permute(V, [1, 0])", "reshape(V, [6, 10])"}));
  Run("compile g.xf", 0);
}

TEST_F(CommandTest, ChainsGiveTheReferencesValues) {
  for (const std::vector<std::string>& steps :
       std::vector<std::vector<std::string>>{{"slice(V, [LEFT], [-1], [LEFT])"},
                                             {"pad(V, 7, [1], [2])"},
                                             {"pad(V, 7, [-1], [2])"},
                                             {"pad(V, 7, [2], [-1])"},
                                             {"pad(V, LEFT, [1], [1])"},
                                             {"cat([V, v0], 0)", "cat([neg(v0), V], 0)"},
                                             {"cat([neg(V), v0], 0)"}}) {
    Write("g.xf", Chain("i32[n]", 40, steps));
    EXPECT_THAT(Run("run g.xf --repeat 1", 0), HasSubstr("agrees")) << steps[0];
  }
}

TEST_F(CommandTest, TheHostAddsUpLongSumsOfSizes) {
  std::string text = "crossfuse 1\n", parts, sizes;
  for (int i = 0; i < 100; ++i) {
    absl::StrAppend(&text, "symbol n", i, " >= 2\nx", i, " = input f32[n", i, ", 8]\n");
    absl::StrAppend(&parts, i ? ", x" : "x", i);
    absl::StrAppend(&sizes, " n", i, "=", 2 + i % 7);
  }
  Write("g.xf", absl::StrCat(text, "output exp(cat([", parts, "], 0))\n#! let", sizes));
  // The last parts' kernel would otherwise take the sizes of all before them.
  EXPECT_THAT(Run("explain g.xf", 0), AllOf(HasSubstr(" s9"), Not(HasSubstr(" s60"))));
  EXPECT_THAT(Run("run g.xf --repeat 1", 0), HasSubstr("agrees"));

  std::string shape = "a + b + c + d";
  for (int i = 1; i < 16; ++i) absl::StrAppend(&shape, ", a + b + c + d");
  Write("g.xf",
        "crossfuse 1\nsymbol a\nsymbol b\nsymbol c\nsymbol d\nx = input f32[" + shape + "]");
  EXPECT_THAT(Run("compile g.xf", 2), HasSubstr("too many terms"));
}

}  // namespace
