#include <gmock/gmock.h>

#include <filesystem>

#include "crossfuse/device.h"

namespace crossfuse {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

std::string Beside(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

std::string Refusal(const std::string& path) {
  return std::string(LoadPlugin(path).status().message());
}

TEST(PluginLoader, SaysWhyAFileIsNoPlugin) {
  EXPECT_THAT(Refusal(Beside("missing.so")), HasSubstr("No such file"));
  EXPECT_THAT(Refusal(Beside("../CMakeCache.txt")), HasSubstr("invalid ELF header"));
  EXPECT_THAT(Refusal(Beside("broken_1.so")), HasSubstr("lacks the symbol xf_get_plugin"));
  EXPECT_THAT(Refusal(Beside("broken_2.so")), HasSubstr("it chose ABI version"));
  EXPECT_THAT(Refusal(Beside("broken_3.so")), HasSubstr("its table lacks device_count"));
  EXPECT_THAT(Refusal(Beside("broken_4.so")), HasSubstr("it refused to start: no licence"));
}

TEST(PluginLoader, FindsDevicesByName) {
  Device* device = FindDevice("cpu").value();
  EXPECT_EQ(device->id(), "cpu:0");
  EXPECT_EQ(LoadPlugin(device->plugin().path()).value(), &device->plugin());
  EXPECT_THAT(Devices(), testing::Contains(device));
  EXPECT_EQ(FindDevice("cpu:3").status().message(),
            "there is no device cpu:3; that plugin has cpu:0");
  EXPECT_THAT(std::string(FindDevice("cpu:x").status().message()), HasSubstr("PLUGIN:INDEX"));
  EXPECT_THAT(std::string(FindDevice("tpu:0").status().message()),
              ContainsRegex("those found are .*cpu"));
}

}  // namespace
}  // namespace crossfuse
