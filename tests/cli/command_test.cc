// Each subcommand, and the forms of its files.
#include "command.h"

#include "absl/strings/str_replace.h"

namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
namespace fs = std::filesystem;

TEST_F(CommandTest, ListsDevices) {
  EXPECT_THAT(Run("devices --json devices.json", 0), HasSubstr("cpu:0"));
  EXPECT_THAT(Read("devices.json"), HasSubstr(R"("simulated": false)"));
}

TEST_F(CommandTest, ListsTheDevicesOfAPluginFile) {
  EXPECT_THAT(Run(absl::StrCat("devices", kFaulty), 0), HasSubstr("faulty:0"));
  EXPECT_THAT(Run("devices --plugin missing.so", 2), HasSubstr("cannot load the plugin"));
}

TEST_F(CommandTest, RunsEachExampleInOneLaunch) {
  for (const fs::directory_entry& example : fs::directory_iterator(EXAMPLES)) {
    if (example.path().extension() != ".xf") continue;
    EXPECT_THAT(Run(absl::StrCat("run --repeat 1 '", example.path().string(), "'"), 0),
                AllOf(HasSubstr("in 1 launch\n"), HasSubstr("reference  agrees")));
  }
}

TEST_F(CommandTest, RunTakesSymbolsAndReportsJson) {
  Write("g.xf", "crossfuse 1\nsymbol n\nx = input i32[n]\noutput neg(x)\n");
  EXPECT_THAT(Run("run --let n=5 g.xf --device cpu:0 --json run.json", 0),
              HasSubstr("5 elements exact"));
  EXPECT_THAT(Read("run.json"), AllOf(HasSubstr(R"("bytes_read": 20)"), HasSubstr(R"("pass")")));
  EXPECT_THAT(Run(absl::StrCat("run g.xf", kFaulty), 1, "dropped_tail"), HasSubstr("DISAGREES"));
}

TEST_F(CommandTest, ExplainsAndCompilesWithoutRunning) {
  Write("g.xf", "crossfuse 1\nx = input i32[256]\noutput div(x, sub(x, x))\n");
  EXPECT_THAT(Run("explain g.xf --json plan.json", 0),
              EndsWith("1 launch, moving 2.0 KiB; the least possible is 2.0 KiB\n"));
  EXPECT_THAT(Read("plan.json"), HasSubstr(R"("bytes_moved": 2048)"));
  EXPECT_THAT(Run("compile g.xf -o out", 0), HasSubstr("not run"));
  EXPECT_THAT(Read("out/launch_0.source"), HasSubstr("define"));
  EXPECT_THAT(Read("out/launch_0.bin"), HasSubstr("ELF"));
}

TEST_F(CommandTest, ExplainsAContractionAsThePluginWouldRunIt) {
  Write("g.xf", "crossfuse 1\nx = input f32[64, 64]\noutput matmul(x, x)\n");
  EXPECT_THAT(Run("explain g.xf", 0), HasSubstr("dot"));
  EXPECT_THAT(Run(absl::StrCat("explain g.xf", kFaulty), 0, "first_version"),
              testing::Not(HasSubstr("dot")));
}

TEST_F(CommandTest, ExplainCountsOnlyTheElementsThatAreNeeded) {
  Write("g.xf", R"xf(crossfuse 1
x = input f32[10, 10]
y = result(call("copy", [neg(slice(x, [0, 0], [1, 2], [10, 5]))]), 0, f32[10, 5])
output reduce(sum, y, [1]), x
)xf");
  EXPECT_THAT(
      Run("explain g.xf --source --svg g.svg", 0),
      AllOf(HasSubstr("2 launches"), HasSubstr("define"), HasSubstr("least possible is 640 B")));
  EXPECT_THAT(Read("g.svg"), AllOf(HasSubstr("launch 1: "), HasSubstr("reduce sum")));
}

TEST_F(CommandTest, ExplainFollowsTheNeededElementsThroughViews) {
  // Each output has bytes, and is written once.
  for (const auto& [outputs, bytes] : std::initializer_list<std::pair<const char*, int>>{
           {"slice(x, [0, 0], [1, 2], [6, 5]), slice(x, [0, 9], [1, -3], [6, 4])", 54 + 42},
           {"slice(pad(x, 0, [2, 0], [0, 0]), [0, 0], [1, 1], [3, 10])", 30 + 10},
           {"slice(cat([x, x], 1), [0, 8], [1, 1], [6, 4])", 24 + 24},
           {"slice(broadcast(x, [4, 6, 10]), [0, 0, 0], [1, 1, 1], [4, 1, 10])", 40 + 10},
           {"slice(permute(x, [1, 0]), [0, 0], [1, 1], [1, 6]), slice(x, [0, 0], [1, 1], [1, 10])",
            16 + 15},
           {"slice(reshape(x, [60]), [0], [2], [30]), slice(x, [0, 1], [1, 2], [6, 5])", 60 + 60},
           {"slice(reshape(x, [6, 2, 5]), [0, 1, 0], [1, 1, 1], [6, 1, 5]), "
            "slice(x, [0, 0], [1, 1], [6, 6])",
            66 + 60},
           {"slice(reshape(x, [60]), [3], [7], [8])", 8 + 8}}) {
    Write("g.xf", absl::StrCat("crossfuse 1\nx = input u8[6, 10]\noutput ", outputs));
    EXPECT_THAT(Run("explain g.xf", 0), EndsWith(absl::StrCat("possible is ", bytes, " B\n")));
  }
}

TEST_F(CommandTest, ADirectiveMayFollowAStatement) {
  Write("g.xf", "crossfuse 1\nsymbol n  #! let n=3\nx = input f32[n]\noutput neg(x)\n");
  EXPECT_THAT(Run("run g.xf", 0), HasSubstr("n=3"));
}

TEST_F(CommandTest, SafetensorsResultsAreAligned) {
  Write("g.xf", "crossfuse 1\nx = input f32[3]\noutput lt(x, 0), neg(x)\n");
  Run("run g.xf --output y.safetensors", 0);
  EXPECT_THAT(Read("y.safetensors"), HasSubstr(R"("output_1":{"data_offsets":[0,12])"));
}

TEST_F(CommandTest, RunReadsAndWritesTensorFiles) {
  Write("g.xf", "crossfuse 1\nsymbol n\nx = input u8[n, 3]\noutput add(x, 1)\n");
  Write("x.npy", Npy("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3), }", "adbecf"));
  EXPECT_THAT(Run("run g.xf --input x.npy --output y.safetensors", 0), HasSubstr("n=2"));
  EXPECT_THAT(Read("y.safetensors"), AllOf(HasSubstr(R"("dtype":"U8")"), EndsWith("bcdefg")));
  Run("run g.xf --input x=y.safetensors --output z", 0);
  EXPECT_EQ(Read("z/output_0.npy"),
            Npy("{'descr': '|u1', 'fortran_order': False, 'shape': (2, 3)}", "cdefgh"));

  EXPECT_THAT(Run("run g.xf --input x.npy --let n=3", 2), HasSubstr("must be 2 as in its file"));
  EXPECT_THAT(Run("run g.xf --input y.safetensors", 2), HasSubstr("no input called 'output_0'"));
  for (const auto& [bytes, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {Npy("{'descr': '|i1', 'shape': (1, 3)}", "abc"), "but this holds i8[1, 3]"},
           {Npy("{'descr': '|u1', 'shape': (2, 3)}", "abc"), "does not match its 3 bytes"},
           {Npy("{'descr': '|u1', 'shape': (-1, -3)}", "abc"), "x.npy: "},
           {Npy("{'descr': '<u4', 'shape': (1,)}", "abcd"), "no type for NumPy's '<u4'"},
           {Npy("{'descr': [('a', '|u1')], 'shape': (1, 3)}", "abc"), "not plain numbers"},
           {Npy("{'descr': '|u1', 'fortran_order': 1, 'shape': (1, 3)}", "abc"), "fortran_order"},
           {"\x93NUMPY\4", "version 4"},
           {"PK\3\4", ".npz"},
           {Npy("{'descr': '|u1'}", ""), "shape is malformed"},
           {Read("y.safetensors").substr(0, Read("y.safetensors").size() - 1), "outside the file"},
           {std::string("\2\0\0\0\0\0\0\0{]", 10), "header is malformed"},
           {"\x93NUMPY", "not a whole"},
           {"", "not a whole"}}) {
    Write("x.npy", bytes);
    EXPECT_THAT(Run("run g.xf --input x.npy", 2), HasSubstr(cause));
  }
}

TEST_F(CommandTest, EveryFormOfANpyFileGivesTheSameResult) {
  Write("g.xf", "crossfuse 1\nx = input i16[2, 2]\noutput add(x, 1)\n");
  const std::string plain = "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 2), }";
  const auto with_long_header = [&](char version) {
    return absl::StrCat("\x93NUMPY",
                        std::string{version, 0, static_cast<char>(plain.size()), 0, 0, 0}, plain,
                        "aAbBcCdD");
  };
  for (const std::string& bytes :
       {Npy(plain, "aAbBcCdD"), with_long_header(2), with_long_header(3),
        Npy("{'descr': '>i2', 'fortran_order': False, 'shape': (2L, 2L)}", "AaBbCcDd"),
        Npy(R"({"shape":(2,2),"fortran_order" : True,"descr":">i2"})", "AaCcBbDd")}) {
    Write("x.npy", bytes);
    Run("run g.xf --repeat 1 --input x.npy --output y.npy", 0);
    EXPECT_THAT(Read("y.npy"), EndsWith("bAcBdCeD")) << bytes;
  }
}

TEST_F(CommandTest, EveryWayOfSavingACaseGivesTheSameCase) {
  const std::string clean =
      "crossfuse 1\n# A note\n#! let n=5\nsymbol n\nx = input i32[n]\noutput add(x,\n 1)\n";
  Write("g.xf", clean);
  const std::string printed = Run("conformance g.xf --print", 0);
  EXPECT_THAT(printed, AllOf(HasSubstr("let n=5"), HasSubstr("add(")));
  for (const std::string& saved :
       {absl::StrReplaceAll(clean, {{"\n", "\r\n"}}), absl::StrReplaceAll(clean, {{"\n", "\r"}}),
        absl::StrReplaceAll(clean, {{" ", "\t"}, {"\n", " \n"}}), "\xEF\xBB\xBF" + clean,
        clean.substr(0, clean.size() - 1)}) {
    Write("g.xf", saved);
    EXPECT_EQ(Run("conformance g.xf --print", 0), printed);
  }
  Write("g.xf", std::string("\xFF\xFE"
                            "c\0r\0",
                            6));
  EXPECT_THAT(Run("run g.xf", 2), HasSubstr("g.xf:1:1: the text is in UTF-16"));
}

TEST_F(CommandTest, NoNameReachesGeneratedCode) {
  Write("g.xf", R"(crossfuse 1
symbol marker_a
%0 = input f32[marker_a] "*/ marker_b\n#error"
marker_c = scalar f32
output mul(%0, marker_c))");
  EXPECT_THAT(Run("compile g.xf --source -o out", 0), testing::Not(HasSubstr("marker")));
  // Every plugin gets the same description.
  EXPECT_THAT(Read("out/launch_0.kernel"),
              AllOf(testing::Not(""), testing::Not(HasSubstr("marker"))));
}

TEST_F(CommandTest, BenchFillsTheCacheAndClearingSparesOtherFiles) {
  Write("g.xf", "crossfuse 1\nx = input f32[1000]\noutput exp(x)\n");
  Write("mine.kernel", "not an entry");
  EXPECT_THAT(Run("cache", 0), HasSubstr("0 kernels"));
  EXPECT_THAT(Run("bench g.xf --seconds 0 --json bench.json", 0), HasSubstr("plain copy"));
  EXPECT_THAT(Read("bench.json"), HasSubstr("copy_seconds"));
  EXPECT_THAT(Run("cache --clear", 0), HasSubstr("removed 2 kernels"));
  EXPECT_THAT(Run("cache", 0), HasSubstr("0 kernels"));
  EXPECT_EQ(Read("mine.kernel"), "not an entry");
}

TEST_F(CommandTest, ThePageMergesReportsAndKeepsTheirTextAsText) {
  Write("g.xf", "crossfuse 1\n#! about </script><img src=x>\nx = input f32[99]\noutput exp(x)\n");
  Run("conformance g.xf --json good.json", 0);
  Run(absl::StrCat("conformance g.xf --json bad.json", kFaulty), 1, "rough_exp");
  Run("conformance --merge good.json bad.json --html page.html", 0);
  EXPECT_THAT(Read("page.html"),
              AllOf(HasSubstr("cpu:0"), HasSubstr("faulty:0"), HasSubstr("define"),
                    HasSubstr("\\u003cimg"), testing::Not(HasSubstr("<img"))));
  EXPECT_THAT(Run("conformance --merge g.xf --html page.html", 2),
              HasSubstr("not a conformance report"));
}

TEST_F(CommandTest, OpensWhatVersionOneStored) {
  EXPECT_THAT(Run("conformance '" STORED "/cases.xf' --json new.json", 0),
              EndsWith("6 passed, 0 failed, 0 skipped\n"));
  EXPECT_THAT(Read("new.json"), HasSubstr(R"("version": 1,)"));
  Run("conformance --merge '" STORED "/report.json' new.json --html page.html", 0);
  EXPECT_THAT(Read("page.html"), HasSubstr("faulty:0"));

  Write("resaved.json", absl::StrReplaceAll(Read("new.json"), {{"n\": 1,", "n\": 1.0,"}}));
  Run("conformance --merge resaved.json --html page.html", 0);
  Write("later.json", absl::StrReplaceAll(Read("new.json"), {{"n\": 1,", "n\": 2,"}}));
  EXPECT_THAT(Run("conformance --merge later.json --html page.html", 2),
              HasSubstr("version 2 of the format"));
}

TEST_F(CommandTest, OpensTheDataAndExpectationsThatVersionOneStored) {
  Run("run '" STORED "/data.xf' --output y.npy", 0);
  const float values[] = {0.5, -3, 103, 8, 1.25, -200};
  EXPECT_THAT(Read("y.npy"),
              EndsWith(std::string(reinterpret_cast<const char*>(values), sizeof(values))));

  EXPECT_THAT(
      Run(absl::StrCat("conformance '" STORED "/cases.xf' --json r.json --expectations '" STORED
                       "/faulty.expectations'",
                       kFaulty),
          0, "hides_faults"),
      AllOf(HasSubstr("1 unsupported: scatter: the device has no atomics\n"),
            EndsWith("4 passed, 0 failed, 2 skipped\n")));
  EXPECT_THAT(Read("r.json"), HasSubstr("its faults go unreported ("));
}

TEST_F(CommandTest, NamesTheCauseOfEachMistake) {
  Write("bad.xf", "crossfuse 1\nx = input f32[3]\noutput exp(y)\n");
  Write("g.xf", "crossfuse 1\nsymbol n\nx = input i32[n]\noutput div(x, sub(x, x))\n");
  for (const auto& [arguments, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"", "Usage"},
           {"frobnicate", "frobnicate"},
           {"run", "required"},
           {"run missing.xf", "cannot read missing.xf: No such file"},
           {"run .", "cannot read .: Is a directory"},
           {"run bad.xf", "bad.xf:3:12: there is no value called 'y'"},
           {"run g.xf", "integer division by zero, at line"},
           {"run g.xf --let m=1", "no symbol called 'm'"},
           {"run g.xf --let n=-1", "must be at least 0"},
           {"run g.xf --let n=9223372036854775807", "input 'x'"},
           {"run g.xf --device abacus:0", "abacus"},
           {"run g.xf --plugin g.xf", "cannot load the plugin"},
           {"fuzz --device cpu:9", "cannot open the device"},
           {"fuzz --jobs 0", "--jobs"},
           {"conformance --quick --shard 3/2", "--shard"},
           {"conformance --quick --filter nothing_like_this", "no case is chosen"},
           {"devices --json no/such/folder.json", "cannot write"},
           {"conformance --list --json r.json", "excludes"},
           {"conformance g.xf", "1 case could not be judged"},
           {"reduce g.xf --let n=0", "nothing to reduce"}}) {
    EXPECT_THAT(Run(arguments, 2), HasSubstr(cause)) << arguments;
  }
}

TEST_F(CommandTest, ConformanceCountsAndReportsEachOutcome) {
  Write("mine.xf", R"(crossfuse 1
#! for OP/T in exp/f32 abs/f32 abs/f64
#! case <b>
x = input $T[99]
output $OP(x)
)");
  Write("known", "unsupported f64 no doubles\n");
  const std::string command = absl::StrCat("conformance mine.xf --expectations known", kFaulty);
  EXPECT_THAT(Run(command + " --jobs 2 --json r.json --junit r.xml", 1, "rough_exp"),
              AllOf(HasSubstr("the worst is at"), HasSubstr("--case 'mine/<b>:OP=exp:T=f32'"),
                    EndsWith("\n1 passed, 1 failed, 1 skipped\n")));
  EXPECT_THAT(Read("r.json"), HasSubstr(R"("outcome": "unsupported")"));
  EXPECT_THAT(Read("r.xml"), AllOf(HasSubstr(R"(failures="1" errors="0")"), HasSubstr("<failure"),
                                   HasSubstr("mine/&#60;b&#62;")));
  EXPECT_THAT(Run(command + " --case 'mine/<b>:OP=exp:T=f32'", 1, "rough_exp"),
              EndsWith("\n0 passed, 1 failed, 0 skipped\n"));
  EXPECT_EQ(Run(command + " --shard 2/2 --list", 0), "mine/<b>:OP=abs:T=f32\n");

  Write("known", "fail OP=exp a rough library\n");
  EXPECT_THAT(Run(command, 0, "rough_exp"), EndsWith("\n2 passed, 0 failed, 1 skipped\n"));
  EXPECT_THAT(Run(command, 1), HasSubstr("UNEXPECTED PASS"));
}

TEST_F(CommandTest, AFuzzFailureBecomesARunnableCase) {
  const std::string fuzz = "fuzz --count 1 --seed 1 --max-steps 2 --save found";
  EXPECT_THAT(Run(fuzz + kFaulty, 1, "crash"), HasSubstr("wrote found/fuzz_1.xf"));
  EXPECT_THAT(Run(absl::StrCat("reduce found/fuzz_1.xf -o small.xf", kFaulty), 0, "crash"),
              HasSubstr("reduced"));
  EXPECT_THAT(Run(absl::StrCat("conformance small.xf", kFaulty), 1, "crash"), HasSubstr("CRASH"));
  EXPECT_THAT(Run("run small.xf", 0), HasSubstr("agrees"));
}

}  // namespace
