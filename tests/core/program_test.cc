// Running programs: arguments, variants, calls, caches and threads.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <set>
#include <thread>

#include "core/graphs.h"
#include "crossfuse/internal/kernel_cache.h"
#include "crossfuse/internal/overlap.h"
#include "runtime/thread_pool.h"

namespace crossfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string Error(const Program& program, const std::vector<Tensor>& inputs) {
  return std::string(program.Run({inputs}).status().message());
}

Tensor ViewOf(const Tensor& base, const Sizes& sizes, const Sizes& strides, int64_t offset) {
  return Host().View(base, sizes, strides, offset).value();
}

int64_t KernelsMade() { return GetKernelCacheStats().compiled + GetKernelCacheStats().disk_hits; }

TEST(Program, WrongArgumentsAreNamed) {
  const auto program = OnCpu(Parse(R"(
      symbol n <= 100
      x = input f32[n, 6]
      y = input f32[n]
      output reshape(x, [n*6//4, 4]), neg(y))"));
  const Tensor x = Filled(DType::kF32, {4, 6}), y = Filled(DType::kF32, {4});
  EXPECT_EQ(Error(*program, {x, y}), "");
  EXPECT_EQ(Error(*program, {x}), "the graph takes 2 inputs, not 1");
  EXPECT_EQ(Error(*program, {x, Filled(DType::kI8, {4})}), "input 1 (y) must be f32[n], not i8[4]");
  EXPECT_THAT(Error(*program, {x, Filled(DType::kF32, {5})}), HasSubstr("not f32[5], where n = 4"));
  EXPECT_THAT(Error(*program, InputsOf(program->graph(), {102})), HasSubstr("at most 100"));
  EXPECT_THAT(Error(*program, InputsOf(program->graph(), {3})),
              HasSubstr("different numbers of elements"));
  EXPECT_THAT(Error(*program, {x, ViewOf(y, {4}, {-1}, 3)}), HasSubstr("must not be negative"));
  EXPECT_EQ(Error(*program, {x, {DType::kF32, {4}, {1}}}), "input 1 has no memory");
}

TEST(Program, MemoryIsCheckedBeforeItIsTouched) {
  const Tensor x = Filled(DType::kF32, {6});
  EXPECT_THAT(Error(*OnCpu(Parse("x = input f32[6]\noutput neg(alias(x, [4], [2]))")), {x}),
              HasSubstr("reach outside a buffer of 6 elements"));
  EXPECT_THAT(Error(*OnCpu(Parse("x = input f32[6]\nupdate x = neg(x)")), {ViewOf(x, {6}, {0}, 0)}),
              HasSubstr("several elements share an address"));
}

TEST(Program, AResultTakesOverADonatedInputOnlyWhereThatIsSafe) {
  struct Donor : Host {
    bool IsUnshared(int) override { return unshared; }
    bool unshared = false;
  };
  const std::pair<const char*, bool> cases[] = {
      {"output neg(x)", true},
      {"output sub(x, broadcast(reduce(max, x, [1]), [300, 300], [0]))", true},
      {"output sub(x, broadcast(reduce(max, x, [0]), [300, 300], [1]))", true},
      {"output neg(x), reduce(max, x, [0]), reduce(max, x, [1])", true},
      {"output reshape(neg(x), [90000]), abs(x)", true},
      {"output add(x, permute(x, [1, 0]))", false},
      {"output neg(permute(x, [1, 0]))", false},
      {"output bitcast(x, i32)", false},
      {"output neg(x), x", false},
      {"output neg(x), alias(x, [5], [1])", false},
  };
  for (const auto& [text, overwrites] : cases) {
    const Graph graph = Parse(absl::StrCat("x = input f32[300, 300]\n", text));
    const auto program = Program::Create(graph, *FindDevice("cpu:0"), {.donated = {0}}).value();
    const std::vector<Tensor> expected = OnCpu(graph)->Run({InputsOf(graph)}).value();
    for (bool unshared : {false, true}) {
      const std::vector<Tensor> inputs = InputsOf(graph);
      Donor host;
      host.unshared = unshared;
      const std::vector<Tensor> outputs = program->Run({inputs}, &host).value();
      const auto same = [](const Tensor& a, const Tensor& b) {
        return std::memcmp(a.data(), b.data(), b.span_bytes()) == 0;
      };
      EXPECT_TRUE(std::ranges::equal(outputs, expected, same)) << text;
      EXPECT_EQ(!same(inputs[0], InputsOf(graph)[0]), overwrites && unshared) << text;
    }
  }
  const Graph graph = Parse("x = input f32[3]\noutput neg(x)");
  EXPECT_THAT(Program::Create(graph, *FindDevice("cpu:0"), {.donated = {1}}).status().ToString(),
              HasSubstr("no such input"));
}

TEST(Program, ServesAnyStridesAndOffsets) {
  const auto program = OnCpu(Parse(R"(
      symbol m
      symbol n
      x = input f32[m, n]
      output mul(x, 2), reduce(sum, x, [1]))"));
  const Tensor base = Filled(DType::kF32, {4000});
  for (const Sizes& strides : {Sizes{35, 1}, {1, 19}, {0, 1}, {80, 2}, {40, 1}, {1, 1}}) {
    for (int64_t offset : {0, 1, 4})
      ExpectSameAsReference(*program, {ViewOf(base, {19, 35}, strides, offset)});
  }
}

TEST(Program, AFewKernelsServeAllSizes) {
  const auto program = OnCpu(Parse(R"(
      symbol m
      symbol n
      x = input f32[m, n]
      output sub(x, broadcast(reduce(sum, x, [1]), [m, n], [0])))"));
  const int64_t before = KernelsMade();
  for (int n = 2; n < 200; ++n)
    ExpectSameAsReference(*program, InputsOf(program->graph(), {n % 7 + 2, n}));
  EXPECT_LE(KernelsMade() - before, 8);
}

TEST(Program, EqualKernelsAreMadeOnce) {
  const Graph graph = Parse("x = input i16[77]\noutput mul(x, 1234)");
  ExpectSameAsReference(*OnCpu(graph), InputsOf(graph));
  const int64_t before = KernelsMade();
  ExpectSameAsReference(*OnCpu(graph), InputsOf(graph));
  EXPECT_EQ(KernelsMade(), before);
}

TEST(Program, OutputsAliasAsDeclared) {
  const auto program = OnCpu(Parse(R"(
      x = input f32[4, 6]
      y = materialize(neg(x), [1, 4])
      output x, y, alias(y, [6], [4], 1), reshape(x, [4, 6]))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  const std::vector<Tensor> out = program->Run({inputs}).value();
  EXPECT_EQ(out[0].data(), inputs[0].data());
  EXPECT_THAT(out[1].strides, ElementsAre(1, 4));
  EXPECT_EQ(out[2].data(), static_cast<float*>(out[1].data()) + 1);
  EXPECT_NE(out[3].data(), inputs[0].data());
}

TEST(Program, RefusesToUpdateAnInputThatOverlapsAnother) {
  const auto program = OnCpu(Parse("a = input f32[8]\nb = input f32[8]\nupdate a = add(a, b)"));
  const Tensor base = Filled(DType::kF32, {32});
  const std::vector<double> before = Values(base);
  EXPECT_EQ(Error(*program, {ViewOf(base, {8}, {1}, 3), ViewOf(base, {8}, {1}, 0)}),
            "input 0 is updated, and shares memory with input 1");
  EXPECT_EQ(Values(base), before);
  ExpectSameAsReference(*program, {ViewOf(base, {8}, {2}, 1), ViewOf(base, {8}, {2}, 0)});
}

TEST(Program, AFaultIsAnErrorAfterWhichItStillWorks) {
  // The gathered value does not depend on the index, which is checked all the same.
  const auto program =
      OnCpu(Parse("i = input i64[9]\noutput gather(broadcast(f32(1), [5], []), [i], [0])"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  static_cast<int64_t*>(inputs[0].data())[8] = 5;
  EXPECT_THAT(Error(*program, inputs), HasSubstr("index 5 is out of range for size 5"));
  static_cast<int64_t*>(inputs[0].data())[8] = 4;
  EXPECT_EQ(Error(*program, inputs), "");
}

TEST(Program, ABadIndexWritesNothingIntoAnInput) {
  const auto program = OnCpu(Parse(R"(
      x = input f32[5]
      u = input f32[3]
      i = input i64[3]
      update x = scatter(x, neg(u), [add(i, 5)], [0]))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  const std::vector<double> before = Values(inputs[0]);
  EXPECT_THAT(Error(*program, inputs), HasSubstr("is out of range for size 5, at line 6"));
  EXPECT_EQ(Values(inputs[0]), before);
}

// Each call returns its operand.
class EchoHost : public Host {
 public:
  absl::Status Call(int, absl::string_view name, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t>, absl::Span<Tensor> results) override {
    called.emplace_back(name);
    for (Tensor& result : results) result = operands[0];
    return absl::OkStatus();
  }
  std::vector<std::string> called;
};

TEST(Program, CallsRunInOrderAndKeepTheirValuesThroughUpdates) {
  const auto program = OnCpu(Parse(R"(
      x = input f32[40]
      a = call("first", [neg(x)])
      b = call("second", [x])
      c = call("unused", [])
      update x = mul(result(a, 0, f32[40]), 3)
      output result(b, 0, f32[40]))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  const std::vector<double> before = Values(inputs[0]);
  EchoHost host;
  EXPECT_EQ(Values(program->Run({inputs}, &host).value()[0]), before);
  EXPECT_EQ(Values(inputs[0])[5], -3 * before[5]);
  EXPECT_THAT(host.called, ElementsAre("first", "second", "unused"));
  EXPECT_THAT(Error(*program, inputs), HasSubstr("the graph calls 'first'"));
}

TEST(Program, RunsOnSeveralThreadsAtOnce) {
  const auto program = OnCpu(Parse("symbol n\nx = input f32[n, 300]\noutput reduce(sum, x, [1])"));
  std::vector<std::jthread> threads;
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      for (int n : {t + 2, 600, 1, 0})
        ExpectSameAsReference(*program, InputsOf(program->graph(), {n}));
    });
  }
}

TEST(Program, CompilesInAChildThatIsForkedWhileAnotherThreadCompiles) {
  const auto compile = [](int number) {
    const auto program =
        OnCpu(Parse(absl::StrCat("x = input i32[9]\noutput add(x, ", number, ")")));
    return program->Run({InputsOf(program->graph())}).ok();
  };
  const std::string folder = KernelCacheDirectory();
  setenv("CROSSFUSE_CACHE_DIR", "", 1);
  ASSERT_TRUE(compile(0));
  for (int round = 1; round <= 6; ++round) {
    // The fork comes when the other thread has begun, and that thread does nothing afterwards.
    struct Signalling : Host {
      void BeginBlocking() override { begun = true; }
      void EndBlocking() override { may_end.wait(false); }
      std::atomic<bool> begun = false, may_end = false;
    } host;
    const auto program =
        OnCpu(Parse(absl::StrCat("x = input f32[99]\noutput pow(x, 0.", round, ")")));
    const std::vector<Tensor> inputs = InputsOf(program->graph());
    const std::jthread other([&] { EXPECT_TRUE(program->Run({inputs}, &host).ok()); });
    while (!host.begun) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(100 << round));
    const pid_t child = fork();
    if (child == 0) {
      alarm(300);
      _exit(compile(round) ? 0 : 1);
    }
    host.may_end = true;
    host.may_end.notify_all();
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  setenv("CROSSFUSE_CACHE_DIR", folder.c_str(), 1);
}

int64_t ResidentKiB() {
  int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * getpagesize() / 1024;
}

TEST(Memory, ARunOfManyKernelsAllocatesOnceBesidesItsOutputs) {
  struct Counting : Host {
    absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                    Device* device) override {
      ++allocations;
      return Host::Allocate(dtype, sizes, strides, device);
    }
    void OnLaunch(const LaunchInfo&) override { ++launches; }
    int allocations = 0, launches = 0;
  } host;
  std::string text = "x0 = input f32[64, 64]\n";
  for (int i = 0; i < 200; ++i) {
    absl::StrAppend(&text, "x", i + 1, " = matmul(x", i, ", x", i, ")\n");
  }
  const auto program = OnCpu(Parse(text + "output x200"));
  const Tensor x = Tensor::Empty(DType::kF32, {64, 64}).value();
  std::fill_n(static_cast<float*>(x.data()), x.numel(), 1.0f / 64);
  const Tensor result = program->Run({{x}}, &host).value()[0];
  EXPECT_EQ(static_cast<float*>(result.data())[77], 1.0f / 64);
  EXPECT_EQ(host.launches, 200);
  EXPECT_EQ(host.allocations, 2);
}

// The sanitizers hold freed memory back, and find leaks in their own way.
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
constexpr int64_t kAllowedGrowthKiB = INT64_MAX;
#else
constexpr int64_t kAllowedGrowthKiB = 4096;
#endif

TEST(Memory, StaysBoundedOverWarmCallsFromFourThreads) {
  const auto program = OnCpu(Parse("symbol n\nx = input f32[n, 8]\noutput reduce(sum, x, [1])"));
  const auto call = [&](int times) {
    std::vector<std::jthread> threads;
    for (int t = 0; t < 4; ++t) {
      threads.emplace_back([&, t] {
        const std::vector<Tensor> inputs = InputsOf(program->graph(), {2 + t % 2});
        for (int i = 0; i < times; ++i) ASSERT_TRUE(program->Run({inputs}).ok());
      });
    }
  };
  call(100);
  const int64_t before = ResidentKiB();
  call(25'000);
  RecordProperty("growth_kib", ResidentKiB() - before);
  EXPECT_LE(ResidentKiB() - before, kAllowedGrowthKiB);
}

TEST(ThreadPool, CoversTheRangeInAForkedChildToo) {
  auto covers = [] {
    std::vector<int> hits(1001);
    ParallelFor(
        1001,
        [](int64_t begin, int64_t end, void* context) {
          for (int64_t i = begin; i < end; ++i) ++static_cast<int*>(context)[i];
        },
        hits.data());
    return std::ranges::count(hits, 1) == 1001;
  };
  ASSERT_TRUE(covers());
  const pid_t child = fork();
  if (child == 0) _exit(covers() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Overlap, AgreesWithListingEveryAddress) {
  std::minstd_rand random(3);
  const Tensor base = Filled(DType::kI16, {400});
  auto pick = [&](int below) { return static_cast<int64_t>(random() % below); };
  auto draw = [&](std::multiset<int64_t>& addresses) {
    const int64_t offset = pick(20);
    const Tensor view = ViewOf(base, {pick(5), pick(5)}, {pick(13), pick(7)}, offset);
    for (int64_t i = 0; i < view.numel(); ++i) {
      addresses.insert(offset + i / view.sizes[1] * view.strides[0] +
                       i % view.sizes[1] * view.strides[1]);
    }
    return view;
  };
  for (int round = 0; round < 5000; ++round) {
    std::multiset<int64_t> of_a, of_b;
    const Tensor a = draw(of_a), b = draw(of_b);
    ASSERT_EQ(MayOverlap(a, b),
              std::ranges::any_of(of_a, [&](int64_t x) { return of_b.contains(x); }));
    ASSERT_EQ(MayOverlapItself(a), std::ranges::adjacent_find(of_a) != of_a.end());
  }
}

}  // namespace
}  // namespace crossfuse::test
