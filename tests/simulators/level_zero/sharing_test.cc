// The Level Zero plugin on memory that a framework allocated.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <level_zero/ze_api.h>

#include "crossfuse/program.h"
#include "crossfuse/text.h"

namespace crossfuse {
namespace {

class Sharing : public testing::Test {
 protected:
  void SetUp() override {
    uint32_t one = 1;
    ASSERT_EQ(zeDriverGet(&one, &driver_), ZE_RESULT_SUCCESS);
    ASSERT_EQ(zeDeviceGet(driver_, &one, &gpu_), ZE_RESULT_SUCCESS);
  }

  void* Allocate(ze_context_handle_t context) {
    const ze_device_mem_alloc_desc_t description = {ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void* memory = nullptr;
    EXPECT_EQ(zeMemAllocDevice(context, &description, 4, 64, gpu_, &memory), ZE_RESULT_SUCCESS);
    return memory;
  }

  Device* const device_ = FindDevice("level_zero:0").value();
  ze_driver_handle_t driver_ = nullptr;
  ze_device_handle_t gpu_ = nullptr;
};

TEST_F(Sharing, KernelsUseMemoryOfAnotherContext) {
  const ze_context_desc_t description = {ZE_STRUCTURE_TYPE_CONTEXT_DESC};
  ze_context_handle_t context = nullptr;
  ASSERT_EQ(zeContextCreate(driver_, &description, &context), ZE_RESULT_SUCCESS);
  const Tensor x = {.dtype = DType::kI32, .base = Allocate(context), .device = device_};
  const std::string key = absl::StrCat("reaches:", reinterpret_cast<uintptr_t>(x.base));
  EXPECT_EQ(device_->Query(key.c_str()).value(), "1");

  int32_t seven = 7;
  ASSERT_EQ(device_->Copy(XF_COPY_TO_DEVICE, {x.base}, {&seven}, 4), absl::OkStatus());
  const Graph graph = ParseGraph("crossfuse 1\nx = input i32[]\noutput mul(x, x)").value();
  const auto outputs = Program::Create(graph, device_).value()->Run({.inputs = {&x, 1}});
  ASSERT_EQ(outputs.status(), absl::OkStatus());
  EXPECT_EQ(*static_cast<int32_t*>(outputs->front().CopyTo(nullptr).value().data()), 49);
}

TEST_F(Sharing, ThePluginWorksInTheDefaultContext) {
  const auto default_context = reinterpret_cast<ze_context_handle_t (*)(ze_driver_handle_t)>(
      dlsym(RTLD_DEFAULT, "zeDriverGetDefaultContext"));
  if (default_context == nullptr)
    GTEST_SKIP() << "the loader is older than version 1.14 of the API";
  std::unique_ptr<Device> device = Device::Open(device_->plugin(), 0).value();
  void* memory = nullptr;
  ASSERT_EQ(device->plugin().table().alloc(device->handle(), 4, &memory, nullptr), XF_OK);
  EXPECT_EQ(zeMemFree(default_context(driver_), memory), ZE_RESULT_SUCCESS);
  testing::internal::CaptureStderr();
  device.reset();
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

}  // namespace
}  // namespace crossfuse
