// CMake runs this for each GPU that is simulated.
#include <level_zero/ze_api.h>

#include "compiler.h"
#include "matrix_units.h"
#include "plugins/fragments.h"

namespace crossfuse::test {
namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, ZE_RESULT_SUCCESS)

class Xmx : public testing::Test {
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
    const ze_event_pool_desc_t pool_description = {ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, nullptr,
                                                   ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1};
    const ze_event_desc_t event = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                                   .signal = ZE_EVENT_SCOPE_FLAG_HOST};
    ze_event_pool_handle_t pool = nullptr;
    ASSERT_OK(zeEventPoolCreate(context_, &pool_description, 0, nullptr, &pool));
    ASSERT_OK(zeEventCreate(pool, &event, &event_));
    ze_device_compute_properties_t compute = {ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
    ASSERT_OK(zeDeviceGetComputeProperties(device_, &compute));
    lanes_ = static_cast<int>(compute.subGroupSizes[0]);
  }

  ze_result_t Build(absl::Span<const simt::MatrixUnit> units, int lanes) {
    std::string source =
        "typedef uint u32; typedef int i32; typedef float f32;\n"
        "#define GLOBAL __global\n#define LANE get_local_id(0)\n";
    for (const simt::MatrixUnit& unit : units) {
      absl::StrAppend(&source, "__kernel __attribute__((intel_reqd_sub_group_size(", lanes,
                      "))) void ", unit.name, KernelOf(unit));
    }
    const level_zero::Target target = {std::string(level_zero::kPortable)};
    const std::string spirv =
        level_zero::Compiler::Get().value()->Compile(source, target, {}).value().artifact;
    const ze_module_desc_t description = {ZE_STRUCTURE_TYPE_MODULE_DESC, nullptr,
                                          ZE_MODULE_FORMAT_IL_SPIRV, spirv.size(),
                                          reinterpret_cast<const uint8_t*>(spirv.data())};
    return zeModuleCreate(context_, device_, &description, &module_, nullptr);
  }

  void Launch(ze_kernel_handle_t kernel, std::string& a, std::string& b, std::string& sums) {
    const ze_host_mem_alloc_desc_t memory = {ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    void* buffers[3] = {};
    for (int i = 0; const std::string* bytes : {&a, &b, &sums}) {
      ASSERT_OK(zeMemAllocHost(context_, &memory, bytes->size(), 64, &buffers[i]));
      std::memcpy(buffers[i], bytes->data(), bytes->size());
      ASSERT_OK(
          zeKernelSetArgumentValue(kernel, i, sizeof(void*), static_cast<void*>(&buffers[i])));
      ++i;
    }
    const ze_group_count_t groups = {1, 1, 1};
    ASSERT_OK(zeCommandListAppendLaunchKernel(list_, kernel, &groups, nullptr, 0, nullptr));
    ASSERT_OK(zeCommandListAppendBarrier(list_, event_, 0, nullptr));
    ASSERT_OK(zeEventHostSynchronize(event_, UINT64_MAX));
    ASSERT_OK(zeEventHostReset(event_));
    std::memcpy(sums.data(), buffers[2], sums.size());
    for (void* buffer : buffers) ASSERT_OK(zeMemFree(context_, buffer));
  }

  ze_device_handle_t device_ = nullptr;
  ze_context_handle_t context_ = nullptr;
  ze_command_list_handle_t list_ = nullptr;
  ze_event_handle_t event_ = nullptr;
  ze_module_handle_t module_ = nullptr;
  int lanes_ = 0;
};

TEST_F(Xmx, TablesAreThoseOfTheExtension) {
  const absl::Span<const simt::MatrixUnit> units = level_zero::MatrixUnits(lanes_);
  ASSERT_EQ(units.size(), 6);
  ASSERT_OK(Build(units, lanes_));
  for (const simt::MatrixUnit& unit : units) {
    const ze_kernel_desc_t description = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC,
                                          .pKernelName = unit.name.c_str()};
    ze_kernel_handle_t kernel = nullptr;
    ASSERT_OK(zeKernelCreate(module_, &description, &kernel));
    ASSERT_OK(zeKernelSetGroupSize(kernel, lanes_, 1, 1));
    CheckTables(unit, [&](auto&... bytes) { Launch(kernel, bytes...); });
  }
}

TEST_F(Xmx, IsRefusedAtAnyOtherWidth) {
  constexpr ze_result_t kRefused = ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
  EXPECT_EQ(Build(level_zero::MatrixUnits(lanes_).first(1), 32), kRefused);
  EXPECT_EQ(Build(level_zero::MatrixUnits(lanes_ == 8 ? 16 : 8).first(1), lanes_), kRefused);
}

}  // namespace
}  // namespace crossfuse::test
