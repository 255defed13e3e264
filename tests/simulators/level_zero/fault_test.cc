// The Level Zero simulator, through the real loader, with a kernel that Crossfuse did not generate.
#include <gtest/gtest.h>
#include <level_zero/ze_api.h>

#include <fstream>
#include <iterator>

namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, ZE_RESULT_SUCCESS)

constexpr uint32_t kWords = 10;

class Driver : public testing::Test {
 protected:
  void SetUp() override {
    uint32_t one = 1;
    ze_driver_handle_t driver = nullptr;
    ASSERT_OK(zeInit(0));
    ASSERT_OK(zeDriverGet(&one, &driver));
    ASSERT_OK(zeDeviceGet(driver, &one, &device_));
    const ze_context_desc_t context = {ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ASSERT_OK(zeContextCreate(driver, &context, &context_));
    const ze_command_queue_desc_t queue = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                           .ordinal = 1,
                                           .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    ASSERT_OK(zeCommandListCreateImmediate(context_, device_, &queue, &list_));
    ASSERT_OK(zeMemAllocDevice(context_, &kMemory, 4 * kWords, 64, device_, &memory_));

    ze_event_pool_handle_t pool = nullptr;
    const ze_event_pool_desc_t pool_description = {ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, nullptr,
                                                   ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1};
    const ze_event_desc_t event = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                                   .signal = ZE_EVENT_SCOPE_FLAG_HOST};
    ASSERT_OK(zeEventPoolCreate(context_, &pool_description, 0, nullptr, &pool));
    ASSERT_OK(zeEventCreate(pool, &event, &event_));

    std::ifstream file(FILL_SPIRV, std::ios::binary);
    const std::vector<uint8_t> spirv(std::istreambuf_iterator<char>(file), {});
    const ze_module_desc_t module_description = {ZE_STRUCTURE_TYPE_MODULE_DESC, nullptr,
                                                 ZE_MODULE_FORMAT_IL_SPIRV, spirv.size(),
                                                 spirv.data()};
    const ze_kernel_desc_t kernel = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = "fill"};
    ze_module_handle_t module = nullptr;
    ASSERT_OK(zeModuleCreate(context_, device_, &module_description, &module, nullptr));
    ASSERT_OK(zeKernelCreate(module, &kernel, &kernel_));
  }

  void Fill(uint32_t words, int value) {
    const ze_group_count_t groups = {words, 1, 1};
    ASSERT_OK(zeKernelSetGroupSize(kernel_, 1, 1, 1));
    ASSERT_OK(zeKernelSetArgumentValue(kernel_, 0, sizeof(memory_), &memory_));
    ASSERT_OK(zeKernelSetArgumentValue(kernel_, 1, sizeof(value), &value));
    ASSERT_OK(zeCommandListAppendLaunchKernel(list_, kernel_, &groups, nullptr, 0, nullptr));
  }
  ze_result_t Read(int* word, size_t size = 4) {
    return zeCommandListAppendMemoryCopy(list_, word, memory_, size, nullptr, 0, nullptr);
  }
  ze_result_t Barrier(ze_event_handle_t event = nullptr) {
    return zeCommandListAppendBarrier(list_, event, 0, nullptr);
  }
  ze_result_t Wait() {
    EXPECT_EQ(Barrier(event_), ZE_RESULT_SUCCESS);
    return zeEventHostSynchronize(event_, UINT64_MAX);
  }

  static constexpr ze_device_mem_alloc_desc_t kMemory = {ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
  ze_device_handle_t device_ = nullptr;
  ze_context_handle_t context_ = nullptr;
  ze_command_list_handle_t list_ = nullptr;
  ze_event_handle_t event_ = nullptr;
  ze_kernel_handle_t kernel_ = nullptr;
  void* memory_ = nullptr;
};

TEST_F(Driver, DefersWorkAndOrdersItOnlyAtBarriers) {
  int early = 0, late = 0;
  Fill(kWords, 7);
  ASSERT_OK(Read(&early));
  ASSERT_OK(Barrier());
  ASSERT_OK(Read(&late));
  EXPECT_EQ(late, 0);
  ASSERT_OK(Wait());
  EXPECT_EQ(early, -1);  // Poison.
  EXPECT_EQ(late, 7);
}

TEST_F(Driver, KeepsWhatUnfinishedWorkUses) {
  Fill(kWords, 7);
  EXPECT_EQ(zeMemFree(context_, memory_), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE);
  EXPECT_EQ(zeKernelDestroy(kernel_), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE);
  EXPECT_EQ(zeCommandListDestroy(list_), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE);
  ASSERT_OK(Wait());
  ASSERT_OK(zeMemFree(context_, memory_));
  ASSERT_OK(zeKernelDestroy(kernel_));
  EXPECT_EQ(zeKernelDestroy(kernel_), ZE_RESULT_ERROR_INVALID_ARGUMENT);
}

TEST_F(Driver, RefusesBadCalls) {
  int words[kWords + 1];
  EXPECT_EQ(Read(words, sizeof(words)), ZE_RESULT_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(zeKernelSetArgumentValue(kernel_, 1, 8, words),
            ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE);
  EXPECT_EQ(zeEventHostSynchronize(event_, UINT64_MAX), ZE_RESULT_ERROR_INVALID_ARGUMENT);
  ASSERT_OK(Wait());
  EXPECT_EQ(Barrier(event_), ZE_RESULT_ERROR_INVALID_ARGUMENT);
}

// The simulator itself never gives this code.
TEST_F(Driver, IsBehindTheValidationLayer) {
  EXPECT_EQ(zeMemAllocDevice(context_, &kMemory, 64, 3, device_, &memory_),
            ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT);
}

using DriverDeathTest = Driver;

TEST_F(DriverDeathTest, LosesTheDeviceToAnOverrun) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  Fill(kWords + 1, 7);
  EXPECT_EXIT(std::_Exit(Wait() == ZE_RESULT_ERROR_DEVICE_LOST), testing::ExitedWithCode(1),
              "fill wrote outside an allocation of 40 bytes");
}

}  // namespace
