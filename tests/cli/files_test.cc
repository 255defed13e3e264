// Which files the command reads, and what it does to those that exist.
#include "command.h"

namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr char kNegate[] = "crossfuse 1\nx = input f32[3]\noutput neg(x)\n";
constexpr char kAdd[] = "crossfuse 1\nx = input u8[2]\ny = input u8[2]\noutput add(x, y)\n";

std::string TwoBytes(const std::string& data) {
  return Npy("{'descr': '|u1', 'shape': (2,)}", data);
}

TEST_F(CommandTest, NoOutputReplacesAnotherKindOfFile) {
  Write("g.xf", kNegate);
  for (const auto& [name, contents] : std::initializer_list<std::pair<std::string, std::string>>{
           {"mine.xf", kNegate},
           {"unfinished.xf", "x = input"},
           {"graph", absl::StrCat("\xEF\xBB\xBF# A note.\r", kNegate)},
           {"x", TwoBytes("ab")},
           {"weights", Safetensors("{}", "")},
           {"known", "# Why.\nfail exp rough\n"},
           {"plugin.so", "\177ELF"}}) {
    Write(name, contents);
    ASSERT_TRUE(Shell("ln -sf " + name + " link"));
    for (const std::string command :
         {"devices --json ", "cache --json ", "run g.xf --json ", "bench g.xf --json ",
          "explain g.xf --svg ", "explain g.xf --json ", "compile g.xf --json ", "fuzz --json ",
          "conformance g.xf --json ", "conformance g.xf --html ", "conformance g.xf --junit "}) {
      EXPECT_THAT(Run(command + (command.size() % 2 ? name : "link"), 2),
                  HasSubstr("will not replace"));
    }
    EXPECT_EQ(Read(name), contents);
  }
  ASSERT_TRUE(Shell("ln g.xf y.npy && ln -s mine.xf launch_0.source"));
  for (const char* arguments : {"run g.xf -o y.npy", "compile g.xf -o .", "reduce g.xf -o ./g.xf",
                                "reduce g.xf -o weights"}) {
    EXPECT_THAT(Run(arguments, 2), HasSubstr("will not replace"));
  }
  EXPECT_EQ(Read("g.xf") + Read("mine.xf"), absl::StrCat(kNegate, kNegate));

  Run("conformance g.xf --json r.json", 0);
  EXPECT_THAT(Run("conformance --merge r.json --html r.json", 2), HasSubstr("this command reads"));
  EXPECT_THAT(Run("conformance g.xf --junit r.json", 2), HasSubstr("holds JSON"));
}

TEST_F(CommandTest, EachOutputReplacesWhatItWroteBefore) {
  Write("g.xf", kNegate);
  for (int i = 0; i < 2; ++i) {
    Run("conformance g.xf --json a --html b --junit c", 0);
    Run("compile g.xf -o new/folder/ --json new/r.json", 0);
    Run("run g.xf -o results --json results/r.json", 0);
    Run("run g.xf -i x=results/output_0.npy -o results", 0);
    Run("fuzz --print --count 1 --save cases", 0);
  }
}

TEST_F(CommandTest, TwoOutputsCannotShareAFile) {
  Write("g.xf", kNegate);
  ASSERT_TRUE(Shell("ln -s r link"));
  for (const char* arguments :
       {"conformance g.xf --json r --junit ./r", "explain g.xf --svg link --json r",
        "run g.xf -o r --json r/output_0.npy", "compile g.xf -o r --json r"}) {
    EXPECT_THAT(Run(arguments, 2), HasSubstr("two outputs"));
  }
  EXPECT_FALSE(Shell("test -e r"));
  Run("explain g.xf --svg /dev/null --json /dev/null", 0);
}

TEST_F(CommandTest, AFailedWriteKeepsEveryOldFile) {
  Write("g.xf", "crossfuse 1\nx = input f32[100000]\noutput reduce(sum, x, [0]), neg(x)\n");
  Run("run g.xf -o out", 0);
  const std::string small = Read("out/output_0.npy"), large = Read("out/output_1.npy");
  before_ = "ulimit -f 64;";
  EXPECT_THAT(Run("run g.xf -i x=out/output_1.npy -o out", 2),
              HasSubstr("cannot write out/output_1.npy: File too large"));
  EXPECT_EQ(Read("out/output_0.npy"), small);
  EXPECT_TRUE(Read("out/output_1.npy") == large);
  EXPECT_TRUE(Shell("test $(ls -A out | wc -l) = 2"));
  EXPECT_TRUE(Shell("'" COMMAND "' explain g.xf >/dev/full 2>output; test $? = 2"));
}

TEST_F(CommandTest, WritingKeepsLinksModesAndStreams) {
  ASSERT_TRUE(Shell("echo old >old && chmod 604 old && ln -s old a && ln -s new b && mkfifo pipe"));
  before_ = "umask 027;";
  for (const std::string link : {"a", "b"}) Run("cache --json " + link, 0);
  EXPECT_THAT(Read("old"), AllOf(HasSubstr("limit_bytes"), Read("new")));
  EXPECT_TRUE(Shell("test -L a -a -L b -a $(stat -c %a old) = 604 -a $(stat -c %a new) = 640"));

  EXPECT_THAT(Run("cache --json /dev/stdout", 0),
              AllOf(StartsWith(folder_), EndsWith(Read("new"))));
  EXPECT_TRUE(Shell("'" COMMAND "' cache --json /dev/stdout | grep -q limit_bytes"));
  EXPECT_TRUE(Shell("{ '" COMMAND "' cache --json pipe >output & } && grep -q limit_bytes pipe"));
  EXPECT_TRUE(Shell("exec 3<>open && rm open && '" COMMAND "' cache --json /dev/fd/3 >output && "
                    "grep -q limit_bytes <&3"));
}

TEST_F(CommandTest, AnInputIsRandomBesideFilesOnlyOnRequest) {
  Write("g.xf", kAdd);
  Write("x.npy", TwoBytes("ab"));
  EXPECT_THAT(Run("run g.xf -i x.npy", 2), HasSubstr("no --input gives 'y'"));
  EXPECT_THAT(Run("reduce g.xf -i x.npy", 2), HasSubstr("no --input gives 'y'"));
  Run("run g.xf -i x.npy --seed 0", 0);
  Run("compile g.xf -i x.npy", 0);
  Write("g.xf", absl::StrCat(kAdd, "#! input y fill=values:1\n"));
  Run("run g.xf -i x.npy -o z.npy", 0);
  EXPECT_THAT(Read("z.npy"), EndsWith("bc"));
}

TEST_F(CommandTest, AnInputComesFromOneFile) {
  Write("g.xf", kAdd);
  Write("x.npy", TwoBytes("\1\1"));
  const std::string entry = R"(":{"dtype":"U8","shape":[2],"data_offsets":)";
  Write("both", Safetensors(absl::StrCat(R"({"__metadata__":{"a":"b"},"x)", entry, R"([0,2]},"y)",
                                         entry, "[2,4]}}"),
                            "..ab"));
  EXPECT_THAT(Run("run g.xf -i x.npy -i both", 2), HasSubstr("'x' is given twice"));
  Run("run g.xf -i both -i x=x.npy -o z.npy", 0);
  EXPECT_THAT(Read("z.npy"), EndsWith("bc"));
}

TEST_F(CommandTest, APathMayHoldAnEqualsSign) {
  Write("g.xf", kAdd);
  ASSERT_TRUE(Shell("mkdir lr=0.1 x=1"));
  Write("lr=0.1/x.npy", TwoBytes("ab"));
  Write("x=1/y.npy", TwoBytes("\1\2"));
  for (const std::string inputs :
       {"-i lr=0.1/x.npy -i x=1/y.npy", "-i y=lr=0.1/x.npy --input=x=x=1/y.npy"}) {
    Run("run g.xf -o a=b.npy " + inputs, 0);
    EXPECT_THAT(Read("a=b.npy"), EndsWith("bd"));
  }
  EXPECT_THAT(Run("run g.xf -i lr=0.2/x.npy", 2), HasSubstr("cannot read lr=0.2/x.npy"));
  EXPECT_THAT(Run("run g.xf -i z=a=b.npy", 2), HasSubstr("no input called 'z'"));
  ASSERT_TRUE(Shell("cp -r x=1 1"));
  EXPECT_THAT(Run("run g.xf -i x=1/y.npy", 2), HasSubstr("may mean"));
}

}  // namespace
