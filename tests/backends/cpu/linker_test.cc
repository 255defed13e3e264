#include "runtime/linker.h"

#include <elf.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>

#include "backends/cpu/harness.h"
#include "runtime/relocations.h"

namespace crossfuse::cpu_test {
namespace {

using ::testing::HasSubstr;

absl::StatusOr<uint32_t> Relocated(uint16_t machine, const cpu::Relocation& relocation,
                                   uint32_t word) {
  const absl::Status status =
      cpu::Relocate(machine, relocation, {reinterpret_cast<char*>(&word), sizeof(word)});
  return status.ok() ? absl::StatusOr<uint32_t>(word) : status;
}

// The words are those that lld writes for the same addresses.
TEST(Relocations, EncodeAArch64) {
  const struct {
    uint32_t type;
    uint64_t place, symbol;
    uint32_t before, after;
  } rows[] = {{R_AARCH64_ADR_PREL_PG_HI21, 0x500000, 0x507ab0, 0x90000000, 0xf0000020},
              {R_AARCH64_ADR_PREL_PG_HI21, 0x500018, 0x4fd000, 0x90000003, 0xb0ffffe3},
              {R_AARCH64_ADD_ABS_LO12_NC, 0x500004, 0x507ab0, 0x91000000, 0x912ac000},
              {R_AARCH64_LDST128_ABS_LO12_NC, 0x500008, 0x507ab0, 0x3dc00001, 0x3dc2ac01},
              {R_AARCH64_LDST64_ABS_LO12_NC, 0x50000c, 0x507ab0, 0xfd400001, 0xfd455801},
              {R_AARCH64_LDST32_ABS_LO12_NC, 0x500010, 0x507ab0, 0xbd400001, 0xbd4ab001},
              {R_AARCH64_CALL26, 0x500014, 0x400010, 0x94000000, 0x97fbffff}};
  for (const auto& [type, place, symbol, before, after] : rows) {
    EXPECT_EQ(Relocated(EM_AARCH64, {type, place, symbol}, before).value(), after) << type;
  }
}

TEST(Relocations, ReachAFarFunctionOnlyThroughItsStub) {
  cpu::Relocation call{.type = R_X86_64_PLT32,
                       .place = 0x1000,
                       .symbol = uint64_t{1} << 40,
                       .addend = -4,
                       .stub = 0x1200};
  EXPECT_THAT(Relocated(EM_X86_64, call, 0).status().message(), HasSubstr("does not fit"));
  call.is_external = true;
  EXPECT_EQ(Relocated(EM_X86_64, call, 0).value(), 0x1fc);
  call.type = R_X86_64_TLSGD;
  EXPECT_THAT(Relocated(EM_X86_64, call, 0).status().message(), HasSubstr("of type 19"));
}

TEST(Linker, SurvivesAnyDamageToAnObject) {
  Builder b{{1, 1}, 1, /*symbolic=*/true};
  b.Write(b.Reduce(Stage::Kind::kRow, Combiner::kSum, {b.Load(DType::kF32, b.Dense({0, 1}))}),
          b.axis(0), Store::Scope::kRow);
  const std::string object = Artifact(b.kernel, "along order=0,1 lanes=8 tail=8 split").value();
  EXPECT_TRUE(cpu::Link(object).value()->Find(cpu::kLaunchTableSymbol).ok());
  EXPECT_THAT(cpu::Link(object).value()->Find("main").status().message(), HasSubstr("lacks main"));
  int refused = 0;
  for (size_t i = 0; i < object.size(); ++i) {
    EXPECT_FALSE(cpu::Link(object.substr(0, i)).ok());
    std::string damaged = object;
    damaged[i] = '\xff';
    refused += !cpu::Link(damaged).ok();
  }
  EXPECT_GT(refused, 50);
}

}  // namespace
}  // namespace crossfuse::cpu_test
