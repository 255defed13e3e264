#include "crossfuse/model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "crossfuse/internal/model_file.h"
#include "crossfuse/xf_model.h"

namespace crossfuse {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// `add` does total += x * scale and returns the sum of total. `scale` returns x * total[0].
constexpr char kFrozen[] = FIXTURES "/v1/totals.xfm";
// Keeps the positive elements, halves them until their sum is at most 4, and negates them if any is
// then below 1. It returns their running sums, with a 0 before the first.
constexpr char kWithRoutines[] = FIXTURES "/v2/halves.xfm";

Tensor Floats(const std::vector<float>& values) {
  const Tensor tensor = Tensor::Empty(DType::kF32, {std::ssize(values)}).value();
  std::ranges::copy(values, static_cast<float*>(tensor.data()));
  return tensor;
}

std::vector<float> Call(ModelState& state, const char* entry, const std::vector<float>& x) {
  const Tensor y = state.Run(entry, {Floats(x)}).value().at(0);
  return {static_cast<float*>(y.data()), static_cast<float*>(y.data()) + y.numel()};
}

std::shared_ptr<const Model> Frozen() {
  return Model::Load(kFrozen, FindDevice("cpu").value()).value();
}

std::string BytesOf(const std::string& path) {
  std::stringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

absl::Status Parse(const std::string& bytes) {
  const Tensor memory = Tensor::Empty(DType::kU8, {std::ssize(bytes)}).value();
  char* const start = static_cast<char*>(memory.data());
  std::ranges::copy(bytes, start);
  return ParseModel({start, bytes.size()}, memory.owner, /*check_weights=*/true).status();
}

TEST(ModelTest, VersionOneOpensWhole) {
  const auto state = ModelState::Create(Frozen()).value();
  EXPECT_THAT(Call(*state, "add", {1, 1, 1}), ElementsAre(9));
  EXPECT_THAT(Call(*state, "", {2, 0, 0}), ElementsAre(13));
  const auto copy = state->Copy().value();
  ASSERT_TRUE(state->Reset().ok());
  EXPECT_THAT(Call(*copy, "scale", {1, 2, 3, 4}), ElementsAre(6, 12, 18, 24));
  EXPECT_THAT(Call(*state, "scale", {1}), ElementsAre(0));
}

TEST(ModelTest, TheFrozenFileWithRoutinesRuns) {
  const auto model = Model::Load(kWithRoutines, FindDevice("cpu").value()).value();
  ASSERT_EQ(model->entries().size(), 1);
  const auto state = ModelState::Create(model).value();
  EXPECT_THAT(Call(*state, "", {1, -5, 2}), ElementsAre(0, 1, 3));
  EXPECT_THAT(Call(*state, "", {2, 0, 12}), ElementsAre(0, -0.5, -3.5));
  EXPECT_THAT(Call(*state, "", {0, -1, 0}), ElementsAre(0));
}

TEST(ModelTest, ARoutineMustFitWhatItCalls) {
  const ModelContents frozen = ReadModel(kWithRoutines, /*check_weights=*/true).value();
  const std::function<void(SavedStep&)> changes[] = {
      [](SavedStep& step) { step.operands.push_back(0); },
      [](SavedStep& step) { step.operands[0] = 1000; },
      [](SavedStep& step) { step.callees[0] = 1000; },
      [](SavedStep& step) { step.callees.clear(); },
      [](SavedStep& step) { step.kind = static_cast<SavedStep::Kind>(4); }};
  for (size_t i = 0; i < frozen.routines.back().steps.size(); ++i) {
    for (const auto& change : changes) {
      ModelContents model = frozen;
      change(model.routines.back().steps[i]);
      EXPECT_THAT(Verify(model).message(), HasSubstr("malformed")) << i;
    }
  }
}

TEST(ModelTest, ThreadsShareAModelAndKeepTheirOwnStates) {
  constexpr int kThreads = 8, kCalls = 50;
  const std::shared_ptr<const Model> model = Frozen();
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, x = static_cast<float>(i)] {
      const auto state = ModelState::Create(model).value();
      for (int call = 1; call <= kCalls; ++call) {
        EXPECT_THAT(Call(*state, "add", {x, x, x}), ElementsAre(9 * x * static_cast<float>(call)));
      }
    });
  }
}

TEST(ModelTest, EveryTruncationAndEveryChangedByteThatMattersIsFound) {
  const std::string whole = BytesOf(kFrozen);
  ASSERT_TRUE(Parse(whole).ok());
  const size_t weights = whole.size() - 64,
               index_end = 64 + *reinterpret_cast<const uint16_t*>(&whole[24]);
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_FALSE(Parse(whole.substr(0, at)).ok()) << at;
    std::string changed = whole;
    changed[at] ^= 4;
    const bool matters =
        at < 40 || (at >= 64 && at < index_end) || (at >= weights && at < weights + 12);
    EXPECT_EQ(Parse(changed).ok(), !matters) << at;
  }
  EXPECT_THAT(Parse(whole.substr(0, 100)).message(), HasSubstr("truncated: it has 100 of"));
  EXPECT_THAT(Parse("PK\3\4").message(), HasSubstr("not a saved model"));
}

TEST(ModelTest, AGraphMayUpdateOnlyState) {
  ModelContents model = ReadModel(kFrozen, true).value();
  for (SavedTensor& tensor : model.tensors) tensor = {tensor.name, Floats({1, 2, 3}), false};
  EXPECT_THAT(Verify(model).message(), HasSubstr("which is not state"));
  model.tensors[0].value = model.tensors[1].value = Floats({1, 2});
  EXPECT_THAT(Verify(model).message(), HasSubstr("with another type or shape"));
}

TEST(ModelTest, AGraphMayNotTakeTwiceWhatItUpdates) {
  ModelContents model = ReadModel(kFrozen, true).value();
  SavedEntry& add = *std::ranges::find(model.entries, "add", &SavedEntry::name);
  const auto is_state = [&](uint32_t number) { return model.tensors[number].is_state; };
  std::ranges::fill(add.tensors, uint32_t{*std::ranges::find_if(add.tensors, is_state)});
  EXPECT_THAT(Verify(model).message(), HasSubstr("which it takes twice"));
}

TEST(ModelTest, SizesFromAFileMustBeOnesThatACallCouldHave) {
  const ModelContents frozen = ReadModel(kFrozen, /*check_weights=*/true).value();
  const auto problem = [&](absl::FunctionRef<void(ModelContents&)> change) {
    ModelContents model = frozen;
    change(model);
    return Verify(model).ToString();
  };
  const auto with_plan = [&](uint32_t entry, const std::vector<int64_t>& sizes) {
    return problem([&](ModelContents& m) { m.targets = {{.plans = {{entry, {sizes}}}}}; });
  };
  EXPECT_THAT(problem([](ModelContents& m) { m.entries[1].example = {-1}; }), HasSubstr("below"));
  EXPECT_THAT(problem([](ModelContents& m) { m.tensors[0].value.sizes.resize(17); }),
              HasSubstr("more than 16 dims"));
  EXPECT_EQ(with_plan(1, frozen.entries[1].example), "OK");
  EXPECT_THAT(with_plan(2, {}), HasSubstr("missing entry point"));
  EXPECT_THAT(with_plan(1, {}), HasSubstr("do not fit"));
  EXPECT_THAT(with_plan(1, {INT64_MAX}),
              testing::AnyOf(HasSubstr("too large"), HasSubstr("above")));
}

TEST(ModelTest, AFailedWriteLeavesTheOldFile) {
  const std::string path = testing::TempDir() + "/kept.xfm";
  ModelContents model = ReadModel(kFrozen, true).value();
  ASSERT_TRUE(WriteModel(model, path).ok());
  const std::string before = BytesOf(path);
  model.entries.clear();
  EXPECT_THAT(WriteModel(model, path).message(), HasSubstr("no entry point"));
  EXPECT_EQ(BytesOf(path), before);
  std::filesystem::remove(path);
}

TEST(ModelTest, TheCApiNamesWhatIsWrong) {
  const auto message = [](xf_model_error* error) {
    std::string text = xf_model_error_message(error);
    xf_model_error_free(error);
    return text;
  };
  xf_model* model = nullptr;
  xf_model_state* state = nullptr;
  EXPECT_THAT(message(xf_model_load("absent.xfm", nullptr, 0, &model)), HasSubstr("absent.xfm"));
  ASSERT_EQ(message(xf_model_load(kFrozen, nullptr, 0, &model)), "");
  EXPECT_STREQ(xf_model_entry_name(model, 1), "scale");
  EXPECT_STREQ(xf_model_input_type(model, 0, 0), "f32[3]");
  EXPECT_EQ(xf_model_input_name(model, 0, 1), nullptr);
  ASSERT_EQ(message(xf_model_state_create(model, &state)), "");
  xf_model_free(model);

  float numbers[] = {1, 0, 2, 0, 3};
  int64_t size = 3, stride = 2;
  const DLTensor x{numbers, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 0};
  DLManagedTensor* y = nullptr;
  ASSERT_EQ(message(xf_model_run(state, "add", &x, 1, &y, 1)), "");
  EXPECT_EQ(*static_cast<float*>(y->dl_tensor.data), 20);
  y->deleter(y);
  EXPECT_THAT(message(xf_model_run(state, "add", &x, 1, &y, 0)), HasSubstr("has 1 outputs"));
  EXPECT_THAT(message(xf_model_run(state, "sub", &x, 1, &y, 1)), HasSubstr("it has add, scale"));
  size = 2;
  EXPECT_THAT(message(xf_model_run(state, "add", &x, 1, &y, 1)), HasSubstr("(x) must be f32[3]"));
  xf_model_state_free(state);
}

}  // namespace
}  // namespace crossfuse
