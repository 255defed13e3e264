// The plugin's table of the cube unit, against the model, which follows the vendor's manual alone.
#include "ascend/cube.h"

#include <gmock/gmock.h>

#include <random>

#include "codegen/test_section.h"
#include "crossfuse/codegen/tile/program.h"
#include "simulators/ascend/entry_points.h"

namespace crossfuse::ascend {
namespace {

using namespace acl;
using testing::HasSubstr;

constexpr char kDialect[] =
#include "ascend/dialect.inc"
// The cube's functions use some of the above.
#include "ascend/cube.inc"
    ;
// Each has several fractals, and a tail.
constexpr int kM = 40, kN = 50, kK = 70;

// Buffers 0 and 1 are a and b, and 2 the sums. Buffers 3 to 5 are the same with a and b transposed.
Kernel Products(DType dtype, const Expr& terms = kK) {
  Kernel kernel;
  for (const bool transposed : {false, true}) {
    test::TestSection b(kernel, {kM, kN}, {terms});
    b.section().local = 1;
    const int32_t x = b.Input(dtype, transposed ? b.Dense({2, 0}) : b.Dense({0, 2}));
    const int32_t w = b.Input(dtype, transposed ? b.Dense({2, 1}) : b.Dense({1, 2}));
    b.Output(b.Dense({0, 1}), b.Dot(x, w, 1 << 2));
  }
  return kernel;
}

std::string Bytes(DType dtype, const std::vector<int>& numbers) {
  std::string bytes;
  for (const int number : numbers) {
    const uint64_t bits = Literal::FromInt(dtype, number).bits;
    bytes.append(reinterpret_cast<const char*>(&bits), ByteSize(dtype));
  }
  return bytes;
}

// Runs the program's one device kernel, and says whether it broke no rule of the model.
bool Launch(const tile::Program& program, std::vector<std::string>& buffers) {
  Handle source = nullptr, binary = nullptr, function = nullptr;
  const char* options[] = {"--npu-arch=dav-2201"};
  size_t size = 0;
  aclrtcCreateProg(&source, program.source.c_str(), "test", 0, nullptr, nullptr);
  EXPECT_EQ(aclrtcCompileProg(source, 1, options), 0);
  aclrtcGetBinDataSize(source, &size);
  std::string image(size, '\0');
  aclrtcGetBinData(source, image.data());
  aclrtcDestroyProg(&source);
  LoadOption magic{kMagicOption, {kAiCoreElfMagic}};
  const LoadOptions load{&magic, 1};
  EXPECT_EQ(aclrtBinaryLoadFromData(image.data(), size, &load, &binary), 0);
  EXPECT_EQ(aclrtBinaryGetFunction(binary, program.kernels[0].name.c_str(), &function), 0);
  std::vector<void*> arguments(program.parameters.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const size_t bytes = buffers[i].size();
    aclrtMalloc(&arguments[i], bytes, AllocationPolicy::kHugePagesFirst);
    aclrtMemcpy(arguments[i], bytes, buffers[i].data(), bytes, CopyKind::kToDevice);
  }
  EXPECT_EQ(aclrtLaunchKernelWithHostArgs(function, 1, nullptr, nullptr, arguments.data(),
                                          arguments.size() * 8, nullptr, 0),
            0);
  const bool is_sound = aclrtSynchronizeStream(nullptr) == 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const size_t bytes = buffers[i].size();
    aclrtMemcpy(buffers[i].data(), bytes, arguments[i], bytes, CopyKind::kToHost);
    aclrtFree(arguments[i]);
  }
  aclrtBinaryUnLoad(binary);
  return is_sound;
}

class CubeTables : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    ASSERT_THAT(aclInit(nullptr), testing::AnyOf(0, kAlreadyInitialized));
    ASSERT_EQ(aclrtSetDevice(0), 0);
  }

  bool Multiplies(const tile::MatrixUnit& unit) {
    device_.matrix.units = {unit};
    const Kernel kernel = Products(unit.operands);
    const auto key = tile::ChooseVariant(kernel, {}, device_, dialect_);
    if (!key.ok()) {
      EXPECT_THAT(key.status().message(), HasSubstr("do not fit"));
      return false;
    }
    std::mt19937 random;
    std::vector<int> a(kM * kK), b(kN * kK), plain(kM * kN), transposed(kM * kN);
    for (std::vector<int>* operand : {&a, &b}) {
      for (int& x : *operand) x = static_cast<int>(random() % 7) - 3;
    }
    for (int i = 0; i < kM * kN; ++i) {
      for (int k = 0, m = i / kN, n = i % kN; k < kK; ++k) {
        plain[i] += a[m * kK + k] * b[n * kK + k];
        transposed[i] += a[k * kM + m] * b[k * kN + n];
      }
    }
    const DType sums = kernel.buffers[2].dtype;
    const std::string x = Bytes(unit.operands, a), w = Bytes(unit.operands, b), y(4 * kM * kN, 0);
    std::vector<std::string> buffers = {x, w, y, x, w, y};
    const tile::Program program = tile::Generate(kernel, *key, device_, dialect_).value();
    EXPECT_EQ(program.kernels.size(), 1);
    return Launch(program, buffers) && buffers[2] == Bytes(sums, plain) &&
           buffers[5] == Bytes(sums, transposed);
  }

  const tile::Dialect dialect_{kDialect};
  tile::DeviceProperties device_ = {.scratch_bytes = 128 * 1024, .matrix = CubeCores(1)};
};

TEST_F(CubeTables, AreRightAndNoEntryCanBeSwapped) {
  using tile::FractalLayout, tile::MatrixUnit, tile::Order;
  for (const MatrixUnit& unit : CubeCores(1).units) {
    SCOPED_TRACE(Name(unit.operands));
    EXPECT_TRUE(Multiplies(unit));
    for (const auto matrix : {&MatrixUnit::a, &MatrixUnit::b, &MatrixUnit::sums}) {
      for (const auto order : {&FractalLayout::fractals, &FractalLayout::elements}) {
        MatrixUnit swapped = unit;
        Order& entry = swapped.*matrix.*order;
        entry = entry == Order::kRowMajor ? Order::kColumnMajor : Order::kRowMajor;
        EXPECT_FALSE(Multiplies(swapped));
      }
      MatrixUnit swapped = unit;
      FractalLayout& layout = swapped.*matrix;
      std::swap(layout.rows, layout.columns);
      EXPECT_TRUE(layout.rows == layout.columns || !Multiplies(swapped));
    }
  }
}

TEST_F(CubeTables, LeaveOtherProductsToTheHostAndRefuseBadKeys) {
  const auto choose = [&](DType dtype, const tile::Dialect& dialect) {
    return tile::ChooseVariant(Products(dtype), {}, device_, dialect).status();
  };
  EXPECT_TRUE(absl::IsUnimplemented(choose(DType::kF64, dialect_)));
  EXPECT_TRUE(absl::IsUnimplemented(choose(DType::kU8, dialect_)));
  const tile::Dialect vectors_only(
#include "ascend/dialect.inc"
  );
  EXPECT_THAT(choose(DType::kF16, vectors_only).message(), HasSubstr("has no xf_acquire"));

  const auto generate = [&](const std::string& key) {
    return tile::Generate(Products(DType::kF32), key + "; " + key, device_, dialect_).status();
  };
  EXPECT_EQ(generate("matrix rows=16 columns=32 depth=16"), absl::OkStatus());
  for (const char* bad :
       {"matrix empty", "matrix rows=24 columns=32 depth=16",
        "matrix rows=256 columns=256 depth=16", "matrix rows=16 columns=32 depth=512",
        "matrix rows=16 columns=32 depth=16 steps=99"}) {
    EXPECT_THAT(generate(bad).message(), HasSubstr("is not a variant")) << bad;
  }
}

TEST_F(CubeTables, GiveGeneralSumsOfIntegersRoomToWrap) {
  Kernel kernel = Products(DType::kI8, Expr::Symbol(0, 1));
  kernel.symbols = {Expr::Symbol(0, 1)};
  EXPECT_THAT(tile::ChooseVariant(kernel, {64}, device_, dialect_).value(),
              testing::Not(HasSubstr("parts")));
  EXPECT_THAT(tile::GeneralVariant(kernel, {64}, device_, dialect_).value(), HasSubstr("parts=2"));
}

}  // namespace
}  // namespace crossfuse::ascend
