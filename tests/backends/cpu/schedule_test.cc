#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "backends/cpu/buffers.h"
#include "backends/cpu/check.h"

namespace crossfuse::cpu_test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using Extents = std::vector<int64_t>;

constexpr DType kF32 = DType::kF32;
constexpr DType kBF16 = DType::kBF16;
constexpr Stage::Kind kRow = Stage::Kind::kRow;

// With these, a section of a megabyte streams.
std::string SmallCaches() { return TestTarget() + ":32K,1024K,2048K"; }

Builder Sum(const Extents& extents, const std::vector<int>& a, const std::vector<int>& b,
            DType dtype, bool symbolic = false) {
  Builder k(extents, static_cast<int>(extents.size()), symbolic);
  const int32_t x = k.Cast(k.Load(dtype, k.Dense(a)), ComputeType(dtype));
  const int32_t y = k.Cast(k.Load(dtype, k.Dense(b)), ComputeType(dtype));
  k.Write(k.Cast(k.Apply(Op::kAdd, {x, y}), dtype), k.Dense(a));
  return k;
}

// Of a masked tensor whose axes lie in memory in the order `layout`. Only axis 0 is parallel.
Builder Softmax(const Extents& extents, const std::vector<int>& layout, DType dtype = kF32,
                bool symbolic = false, bool in_place = false) {
  Builder b(extents, 1, symbolic);
  const int32_t load = b.Load(dtype, b.Dense(layout));
  const int32_t x = b.Apply(Op::kSelect, {b.Load(DType::kBool, b.Dense(layout)),
                                          b.Constant(kF32, -9), b.Cast(load, kF32)});
  const int32_t peak = b.Reduce(kRow, Combiner::kMax, {x});
  const int32_t e = b.Apply(Op::kExp, {b.Apply(Op::kSub, {x, peak})});
  const int32_t total = b.Reduce(kRow, Combiner::kSum, {e});
  const int32_t y = b.Cast(b.Apply(Op::kMul, {e, b.Apply(Op::kDiv, {peak, total})}), dtype);
  if (in_place) {
    b.Overwrite(load, y);
  } else {
    b.Write(y, b.Dense(layout));
  }
  b.Write(total, b.axis(0), Store::Scope::kRow);
  return b;
}

TEST(MapTest, TailsOfEveryTypeStayInBounds) {
  for (DType dtype : {DType::kI8, DType::kI64, DType::kF16, kBF16, kF32}) {
    for (int64_t columns : {1, 3, 77}) Check(Sum({3, columns}, {0, 1}, {1}, dtype), "^map");
    for (int64_t columns : {0, 77}) Check(Sum({3, columns}, {0, 1}, {1}, dtype, true), "^map");
  }
  Check(Sum({}, {}, {}, kF32), "^map");
  Check(Sum({5, 300}, {0, 1}, {1}, kBF16), "paired");
}

TEST(MapTest, ShortInnermostAxes) {
  for (int64_t length : {2, 3, 6, 7}) {
    for (int other : {0, 1}) {
      Check(Sum({5001, length}, {0, 1}, {other}, other ? kF32 : kBF16), "order=0 ");
    }
  }
  Check(Sum({9001, 2}, {0, 1}, {0}, kF32, true), "order=1,0");
}

TEST(MapTest, AShortAxisIsNotMergedIfThatWouldMakeGathers) {
  Builder b({501, 2}, 2);
  b.Write(b.Load(kF32, b.axis(0), {b.axis(1) - 1}), b.Dense({0, 1}));
  Check(b, "order=1,0");
}

TEST(MapTest, OtherLayoutsArePacked) {
  Check(Sum({301, 267}, {0, 1}, {1, 0}, kF32), "order=0,1 .*pack=1,0");
  Check(Sum({3, 131, 150}, {0, 1, 2}, {0, 2, 1}, kBF16, true), "pack=0,2,1");
  Check(Sum({130, 101}, {0, 1}, {1, 0}, DType::kI64), "pack=1,0");
  Check(Sum({150, 50, 16}, {0, 1, 2}, {1, 0, 2}, kF32), "pack=1,0,2");
}

TEST(MapTest, LargeOutputsStream) {
  Check(Sum({35, 2496}, {0, 1}, {1}, DType::kF64), "stream$", 0, SmallCaches());
  Check(Sum({4, 20001}, {0, 1}, {1}, DType::kF64, true), "stream peel", 0, SmallCaches());
}

TEST(RowTest, RowsAtOddAddressesArePeeled) {
  Check(Softmax({70, 2, 1001}, {0, 1, 2}), "keep stream peel", 1e-5, SmallCaches());
}

TEST(MapTest, StridedAndGeneralIndices) {
  for (DType dtype : {kF32, DType::kI16}) {
    Builder b({5, 75}, 2);
    const Expr i = b.axis(0), j = b.axis(1);
    for (const Expr& index : {2 * j + i, 74 - j, 3 * j, 100 * j, FloorDiv(j, 2), FloorDiv(j + i, 3),
                              Mod(j, 4) * 50 + FloorDiv(j, 4), Min(j, 40), Mod(j - 9 * i, 75)}) {
      b.Write(b.Load(dtype, index), b.Dense({0, 1}));
    }
    b.Write(b.Load(dtype, j), 75 * i + 74 - j);
    b.Write(b.Load(dtype, j), 2 * b.Dense({0, 1}));
    Check(b);
  }
}

TEST(MapTest, GuardedElementsAreNotTouched) {
  for (DType dtype : {kF32, kBF16}) {
    for (int64_t low : {3, 64}) {
      Builder b({6, 135}, 2, low == 3);
      const Expr i = b.axis(0), j = b.axis(1);
      const Guard box = {j - low, low + 63 - j, i - 1};
      const int32_t inside = b.Load(dtype, (i - 1) * 64 + j - low, box);
      const int32_t test = b.Add({.kind = Instr::Kind::kTest, .dtype = DType::kBool, .guard = box});
      b.Write(b.Apply(Op::kSelect, {test, inside, b.Load(dtype, i, {j - 2 * i})}), b.Dense({0, 1}));
      b.Write(inside, (i - 1) * 64 + j - low).guard = box;
      Check(b);
    }
  }
}

TEST(RowTest, CostlyPartsOfAConcatenationAreSkippedOutsideThem) {
  Builder b({5, 150}, 1);
  const Expr i = b.axis(0), j = b.axis(1);
  const auto join = [&](const Expr& inside, int32_t part, int32_t rest) {
    const Instr test{.kind = Instr::Kind::kTest, .dtype = DType::kBool, .guard = {inside}};
    return b.Apply(Op::kSelect, {b.Add(test), part, rest});
  };
  const auto part = [&](int first) {
    return b.Apply(Op::kExp, {b.Load(kF32, i * 50 + j - first, {j - first, first + 49 - j})});
  };
  const int32_t whole = join(49 - j, part(0), join(99 - j, part(50), part(100)));
  b.Write(b.Apply(Op::kDiv, {whole, b.Reduce(kRow, Combiner::kSum, {whole})}), b.Dense({0, 1}));
  Check(b, "^along", 1e-5);
}

TEST(RowTest, AlongRows) {
  Check(Softmax({7, 133}, {0, 1}), "^along.*keep", 1e-5);
  Check(Softmax({7, 333}, {0, 1}, kBF16, true), "^along.*paired keep", 1e-2);
  Check(Softmax({4, 5, 45}, {1, 0, 2}, kF32, true, true), "^along.*keep", 1e-5);
  Check(Softmax({2, 70001}, {0, 1}, kF32, false, true), "^along.*split", 1e-5);
  Check(Softmax({2, 700, 101}, {1, 0, 2}, kBF16, true), "^along.*split", 1e-2);
}

TEST(RowTest, AcrossRows) {
  Check(Softmax({1301, 70}, {1, 0}), "^across", 1e-5);
  Check(Softmax({333, 9}, {1, 0}, kBF16, true, true), "^across.*paired", 1e-2);
  Check(Softmax({45, 3000}, {1, 0}, kF32, true), "^across.*split", 1e-5);
  Check(Softmax({1000, 2}, {0, 1}), "^across", 1e-5);
}

TEST(RowTest, OperandsThatRunAcrossTheRowsArePacked) {
  for (bool symbolic : {false, true}) {
    Builder b({211, 301}, 1, symbolic);
    const int32_t across = b.Load(kF32, b.Dense({1, 0}));
    const int32_t x = b.Apply(Op::kMul, {b.Load(kF32, b.Dense({0, 1})), across});
    const int32_t total = b.Reduce(kRow, Combiner::kSum, {x});
    b.Write(b.Apply(Op::kAdd, {x, b.Apply(Op::kSub, {across, total})}), b.Dense({0, 1}));
    b.Write(b.Reduce(Stage::Kind::kColumn, Combiner::kSum, {x}), b.axis(1), Store::Scope::kColumn);
    Check(b, "^along.*pack=1,0");
  }
}

TEST(RowTest, EmptyExtents) {
  for (const Extents& extents : {Extents{0, 9}, Extents{40, 0}, Extents{0, 0}, Extents{1, 1}}) {
    for (bool symbolic : {false, true}) Check(Softmax(extents, {0, 1}, kF32, symbolic), "", 1e-5);
  }
}

struct Layout {
  Extents extents;
  std::vector<int> order;
  std::string variant;
};

std::vector<Layout> Layouts() {
  return {{{9, 301}, {0, 1}, "^along"},
          {{301, 9}, {1, 0}, "^across"},
          {{2, 70001}, {0, 1}, "^along"},
          {{45, 3001}, {1, 0}, "^across"}};
}

TEST(RowTest, ArgmaxAndMoments) {
  for (const Layout& layout : Layouts()) {
    for (bool in_place : {false, true}) {
      Builder b(layout.extents, 1, in_place);
      const int32_t load = b.Load(kF32, b.Dense(layout.order));
      const int32_t x = b.Apply(Op::kAdd, {load, b.Constant(kF32, 1e6)});
      const int32_t at =
          b.Add({.kind = Instr::Kind::kIndex, .dtype = DType::kI64, .index = b.axis(1)});
      const int32_t best = b.Reduce(kRow, Combiner::kArgMax, {x, at});
      const int32_t mean = b.Reduce(kRow, Combiner::kMoments, {x});
      for (int32_t result : {best, b.Second(best), mean, b.Second(mean)}) {
        b.Write(result, b.axis(0), Store::Scope::kRow);
      }
      if (in_place) b.Overwrite(load, x);
      Check(b, layout.variant, 2e-7);
    }
  }
}

TEST(RowTest, Scans) {
  for (const Layout& layout : Layouts()) {
    Builder b(layout.extents, 1, true);
    const int32_t x = b.Load(kF32, b.Dense(layout.order));
    const int32_t shifted = b.Apply(Op::kSub, {x, b.Reduce(kRow, Combiner::kMax, {x})});
    b.Write(b.Reduce(Stage::Kind::kScan, Combiner::kSum, {shifted}), b.Dense(layout.order));
    b.Write(b.Reduce(Stage::Kind::kScan, Combiner::kMin, {x}), b.Dense(layout.order));
    Check(b, layout.variant);
  }
}

TEST(RowTest, ColumnStagesShareTheSweepOverRows) {
  for (const Extents& extents :
       {Extents{300, 77}, Extents{2, 70001}, Extents{0, 40}, Extents{1, 40}}) {
    for (DType dtype : {kF32, kBF16}) {
      Builder b(extents, 1, dtype == kF32);
      const int32_t x = b.Cast(b.Load(dtype, b.Dense({0, 1})), kF32);
      const int32_t y = b.Apply(Op::kSub, {x, b.Reduce(kRow, Combiner::kMax, {x})});
      b.Write(b.Cast(y, dtype), b.Dense({0, 1}));
      b.Write(b.Reduce(Stage::Kind::kColumn, Combiner::kSum, {y}), b.axis(1),
              Store::Scope::kColumn);
      b.Write(b.Cast(b.Reduce(Stage::Kind::kColumn, Combiner::kMin, {x}), dtype), b.axis(1),
              Store::Scope::kColumn);
      Check(b, "^along");
    }
  }
}

TEST(RowTest, LongSumsStayAccurate) {
  for (int64_t rows : {1, 32}) {
    Builder b({rows, 66'000'000 / rows}, 1);
    b.Write(b.Reduce(kRow, Combiner::kSum, {b.Load(kF32, Mod(b.Dense({1, 0}), 64))}), b.axis(0),
            Store::Scope::kRow);
    std::vector<Memory> buffers = {Memory(kF32, 64), Memory(kF32, rows)};
    for (int i = 0; i < 64; ++i) buffers[0].Set(i, 0.1);
    ASSERT_TRUE(Runner::Create(b.kernel, {}).value().Run(buffers).ok());
    EXPECT_NEAR(buffers[1].Get(0) * static_cast<double>(rows) / 6.6e6, 1, 1e-6);
  }
}

TEST(IndirectTest, GathersAndScatters) {
  for (const Extents& extents : {Extents{1500, 70}, Extents{1500, 1}}) {
    for (bool per_row : {false, true}) {
      Builder b(extents, 2);
      const Expr at = b.Indirect(per_row ? b.axis(0) : b.Dense({0, 1}), 5);
      b.Write(b.Load(kF32, at * extents[1] + b.axis(1)), b.Dense({0, 1}));
      const int32_t update = b.Load(kF32, b.Dense({0, 1}));
      b.Write(update, at * extents[1] + b.axis(1)).mode = Store::Mode::kCombine;
      b.kernel.buffers.back().access = Access::kReadWrite;
      Check(b);
    }
  }
}

TEST(IndirectTest, OnlyScattersThatCannotCollideUseThreads) {
  for (bool collides : {false, true}) {
    Builder b({500, 300}, 2);
    const Expr at = b.Indirect(b.Dense({0, 1}), 5);
    b.Write(b.Load(kF32, b.Dense({0, 1})), (collides ? 1 : 5) * b.axis(0) + at).mode =
        Store::Mode::kCombine;
    b.kernel.buffers.back().access = Access::kReadWrite;
    Check(b);
    EXPECT_EQ(Runner::parallel_calls(), collides ? 0 : 1);
  }
}

TEST(FaultTest, BadIndicesAndDivisorsAreReportedButInactiveLanesAreNot) {
  Builder b({37}, 1);
  const int32_t x = b.Load(DType::kI32, b.Indirect(b.axis(0), 5));
  b.Write(b.Apply(Op::kDiv, {x, b.Load(DType::kI32, b.axis(0))}), b.axis(0));
  const Runner runner = Runner::Create(b.kernel, {}).value();
  std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
  for (int i = 0; i < 37; ++i) buffers[2].Set(i, 2);
  EXPECT_EQ(runner.Run(buffers), absl::OkStatus());
  buffers[2].Set(36, 0);
  EXPECT_EQ(runner.Run(buffers).code(), absl::StatusCode::kOutOfRange);
  buffers[2].Set(36, 2);
  buffers[0].Set(3, -1e12);
  EXPECT_EQ(runner.Run(buffers).code(), absl::StatusCode::kOutOfRange);
}

TEST(ThreadTest, ResultsDoNotDependOnTheThreadCount) {
  for (const Builder& b : {Softmax({2, 70001}, {0, 1}), Softmax({45, 3000}, {1, 0})}) {
    const Runner runner = Runner::Create(b.kernel, {}).value();
    const std::vector<Memory> one = MakeBuffers(b.kernel, {}, true);
    const std::vector<Memory> many = MakeBuffers(b.kernel, {}, false);
    ASSERT_TRUE(runner.Run(one, 1).ok() && runner.Run(many, 7).ok());
    EXPECT_GT(Runner::parallel_calls(), 0);
    for (int i : {2, 3}) {
      EXPECT_EQ(std::memcmp(one[i].data<char>(), many[i].data<char>(), one[i].size() * 4), 0);
    }
  }
}

TEST(ThreadTest, SmallWorkUsesNone) {
  Check(Softmax({12, 64}, {0, 1}), "", 1e-5);
  EXPECT_EQ(Runner::parallel_calls(), 0);
}

TEST(ThreadTest, KernelsCompileAndLoadConcurrently) {
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back(
        [i] { EXPECT_TRUE(Runner::Create(Softmax({9, 40 + i}, {0, 1}).kernel, {}).ok()); });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST(SectionTest, SectionsWithDifferentPhasesShareALaunch) {
  Builder b = Softmax({2, 70001}, {0, 1});
  for (const Builder& other : {Sum({77}, {0}, {0}, kBF16), Softmax({301, 9}, {1, 0}), Builder(b)}) {
    Section section = other.section();
    const auto shift = static_cast<int32_t>(b.kernel.buffers.size());
    for (Instr& instr : section.body) instr.ref += instr.kind == Instr::Kind::kLoad ? shift : 0;
    for (Store& store : section.stores) store.buffer += shift;
    b.kernel.sections.push_back(section);
    for (const Buffer& buffer : other.kernel.buffers) b.kernel.buffers.push_back(buffer);
  }
  Check(b, "split; map.*; across", 1e-5);
  // The first and the last are alike, and share their code.
  const std::string source = Source(b.kernel, Select(b.kernel, {}).value()).value();
  EXPECT_THAT(source, HasSubstr("routine2"));
  EXPECT_THAT(source, testing::Not(HasSubstr("routine3")));
}

TEST(VariantTest, OneServesManySizes) {
  const Builder b = Softmax({1, 1}, {0, 1}, kF32, true);
  const std::string variant = Select(b.kernel, {50, 100}).value();
  for (int64_t columns : {64, 257, 4099})
    EXPECT_EQ(Select(b.kernel, {99, columns}).value(), variant);
}

TEST(VariantTest, AShortLineOfALargeSectionIsAConstant) {
  const Builder b = Softmax({90000, 3}, {0, 1}, kF32, true);
  Check(b, "^fixed symbols=1 values=3; ", 1e-5);
  EXPECT_THAT(Source(b.kernel, "fixed symbols=2 values=3; along order=0,1 lanes=8 tail=8")
                  .status()
                  .ToString(),
              HasSubstr("not a variant"));
}

TEST(VariantTest, CandidatesVaryTheStepTheAxisAndStreaming) {
  const auto some = [](const char* pattern) { return testing::Contains(ContainsRegex(pattern)); };
  const std::vector<std::string> keys = Candidates(Softmax({200000, 9}, {0, 1}).kernel, {}).value();
  EXPECT_THAT(keys, testing::AllOf(some("^along"), some("^across"), some("stream")));
  EXPECT_THAT(keys, testing::Contains(testing::Not(HasSubstr("stream"))));
  EXPECT_EQ(Candidates(Sum({4096}, {0}, {0}, kF32).kernel, {}).value().size(), 3);
}

// Whatever key compile accepts must be right, and not only those that the scheduler would choose.
TEST(VariantTest, EveryLegalKeyIsRight) {
  Builder scan({19, 77}, 1), columns({19, 77}, 1);
  for (Builder* b : {&scan, &columns}) {
    const int32_t x = b->Load(kF32, b->Dense({1, 0}));
    const int32_t y = b->Apply(Op::kSub, {x, b->Reduce(kRow, Combiner::kMax, {x})});
    if (b == &scan) b->Write(b->Reduce(Stage::Kind::kScan, Combiner::kSum, {y}), b->Dense({0, 1}));
    if (b == &scan) continue;
    b->Write(b->Reduce(Stage::Kind::kColumn, Combiner::kSum, {y}), b->axis(1),
             Store::Scope::kColumn);
  }
  for (const Builder& b :
       {Sum({19, 77}, {0, 1}, {1, 0}, kBF16), Softmax({19, 77}, {0, 1}), scan, columns}) {
    std::vector<std::string> legal;
    for (const char* loops :
         {"map order=0,1", "map order=1,0", "along order=0,1", "across order=1,0"}) {
      for (const char* step : {" lanes=8 tail=4", " lanes=8 tail=4 paired", " lanes=12 tail=4"}) {
        for (const char* rows :
             {"", " split", " keep", " pack=1,0", " keep pack=1,0", " split keep"}) {
          for (const char* stream : {"", " stream peel"}) {
            const std::string key = absl::StrCat(loops, step, rows, stream);
            const absl::Status status = Artifact(b.kernel, key).status();
            if (status.ok()) legal.push_back(key);
            if (!status.ok()) EXPECT_THAT(status.message(), HasSubstr("not a variant"));
          }
        }
      }
    }
    EXPECT_GE(legal.size(), 8);
    CheckVariants(b, legal, 1e-5);
  }
}

TEST(TargetTest, CacheSizesSetTheThresholds) {
  const auto key = [](const Builder& b, const char* caches) {
    return Select(b.kernel, {}, TestTarget() + caches).value();
  };
  const Builder b = Softmax({9, 20001}, {0, 1});
  EXPECT_EQ(key(b, ""), key(b, ":32K,1024K,32768K"));
  EXPECT_THAT(key(b, ""), testing::EndsWith("keep"));
  EXPECT_THAT(key(b, ":32K,256K,32768K"), testing::Not(HasSubstr("keep")));
  EXPECT_THAT(key(b, ":32K,1024K,2048K"), HasSubstr("keep stream"));
  for (const char* caches : {":", ":32K", ":32K,0K", ":32K,1M", ":32K,-4K", ":32K,1024K:"}) {
    EXPECT_THAT(Select(b.kernel, {}, TestTarget() + caches).status().message(), HasSubstr(caches));
  }
}

TEST(TargetTest, TinyCachesAndTheDevicesOwnGiveRightResults) {
  for (const std::string& target : {TestTarget() + ":1K,16K", DeviceTarget()}) {
    Check(Softmax({301, 70}, {1, 0}), "^across", 1e-5, target);
    Check(Sum({301, 267}, {0, 1}, {1, 0}, kF32), "pack", 0, target);
  }
}

TEST(VariantTest, BadArgumentsAreNamed) {
  const Builder b = Sum({8}, {0}, {0}, kF32);
  EXPECT_THAT(Select(b.kernel, {}, "sm_80").status().ToString(), HasSubstr("sm_80"));
  EXPECT_THAT(Source(b.kernel, "map order=3 lanes=8 tail=8").status().ToString(),
              HasSubstr("variant"));
}

#if defined(__x86_64__)
TEST(TargetTest, BaselineRuns) {
  const std::string target = "x86_64:x86-64:";
  Check(Softmax({7, 133}, {0, 1}, kBF16), "tail=4", 1e-2, target);
  Check(Sum({301, 267}, {0, 1}, {1, 0}, DType::kF16), "pack", 0, target);
}

TEST(TargetTest, Avx512Compiles) {
  const std::string target = "x86_64:znver4:+avx512f,+avx512bw,+avx512dq,+avx512vl";
  for (const Builder& b : {Softmax({7, 333}, {0, 1}, kBF16), Softmax({1301, 70}, {1, 0}),
                           Sum({301, 267}, {0, 1}, {1, 0}, kF32)}) {
    const std::string variant = Select(b.kernel, {}, target).value();
    EXPECT_THAT(variant, ContainsRegex("tail=16"));
    EXPECT_THAT(Source(b.kernel, variant, target).value(), HasSubstr("masked.load.v16"));
  }
}

TEST(TargetTest, TheStackIsAlignedForSpilledVectors) {
  const Builder b = Softmax({7, 333}, {0, 1}, kBF16);
  for (const auto& [target, bytes] :
       {std::pair{"x86_64:znver3:+avx2,+fma", 32},
        std::pair{"x86_64:znver4:+avx512f,+avx512bw,+avx512dq,+avx512vl", 64}}) {
    const std::string and_rsp = std::string("\x48\x83\xe4") + static_cast<char>(-bytes);
    const std::string variant = Select(b.kernel, {}, target).value();
    EXPECT_TRUE(Artifact(b.kernel, variant, target).value().find(and_rsp) != std::string::npos)
        << target;
  }
}
#endif

}  // namespace
}  // namespace crossfuse::cpu_test
