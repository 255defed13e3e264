// Compiles only if third_party/ascend/acl.h agrees with the vendor's headers. scripts/check-acl
// runs it.
#include <acl/acl.h>

#include <cstddef>
#include <type_traits>

#include "ascend/acl.h"

namespace ours = crossfuse::ascend::acl;

// The vendor's type for each of ours.
template <typename T>
struct Theirs : std::type_identity<T> {};
#define SAME(Our, Their) \
  template <>            \
  struct Theirs<ours::Our> : std::type_identity<Their> {}
SAME(CopyKind, aclrtMemcpyKind);
SAME(AllocationPolicy, aclrtMemMallocPolicy);
SAME(Attribute, aclrtDevAttr);
SAME(OverflowMode*, aclrtFloatOverflowMode*);
SAME(LaunchConfig*, aclrtLaunchKernelCfg*);
SAME(Placeholder*, aclrtPlaceHolderInfo*);
SAME(LoadOptions const*, const aclrtBinaryLoadOptions*);

// It takes the overload of that type, and there must be one.
template <typename Result, typename... Parameters>
constexpr bool Declared(std::type_identity_t<Result (*)(typename Theirs<Parameters>::type...)>) {
  return true;
}
#define CHECK(name, ...) static_assert(Declared<__VA_ARGS__>(&::name));
namespace crossfuse::ascend::acl {
XF_ACL_FUNCTIONS(CHECK)
}

#define EQUAL(our, their) static_assert(static_cast<long>(ours::our) == static_cast<long>(their))
EQUAL(kInvalidParameter, ACL_ERROR_INVALID_PARAM);
EQUAL(kAlreadyInitialized, ACL_ERROR_REPEAT_INITIALIZE);
EQUAL(kNoContext, ACL_ERROR_RT_CONTEXT_NULL);
EQUAL(kOutOfMemory, ACL_ERROR_RT_MEMORY_ALLOCATION);
EQUAL(kVectorCoreException, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION);
EQUAL(CopyKind::kToDevice, ACL_MEMCPY_HOST_TO_DEVICE);
EQUAL(CopyKind::kToHost, ACL_MEMCPY_DEVICE_TO_HOST);
EQUAL(CopyKind::kOnDevice, ACL_MEMCPY_DEVICE_TO_DEVICE);
EQUAL(AllocationPolicy::kHugePagesFirst, ACL_MEM_MALLOC_HUGE_FIRST);
EQUAL(Attribute::kVectorCores, ACL_DEV_ATTR_VECTOR_CORE_NUM);
EQUAL(Attribute::kUnifiedBufferBytes, ACL_DEV_ATTR_UBUF_PER_VECTOR_CORE);
EQUAL(OverflowMode::kSaturate, ACL_RT_OVERFLOW_MODE_SATURATION);
EQUAL(OverflowMode::kInfinity, ACL_RT_OVERFLOW_MODE_INFNAN);
EQUAL(kMagicOption, ACL_RT_BINARY_LOAD_OPT_MAGIC);
EQUAL(kAiCoreElfMagic, ACL_RT_BINARY_MAGIC_ELF_AICORE);

static_assert(sizeof(aclrtMemcpyKind) == 4 && sizeof(aclrtMemMallocPolicy) == 4 &&
              sizeof(aclrtDevAttr) == 4 && sizeof(aclrtFloatOverflowMode) == 4);
static_assert(sizeof(ours::LoadOption) == sizeof(aclrtBinaryLoadOption) &&
              offsetof(ours::LoadOption, value) == offsetof(aclrtBinaryLoadOption, value));
static_assert(sizeof(ours::LoadOptions) == sizeof(aclrtBinaryLoadOptions) &&
              offsetof(ours::LoadOptions, count) == offsetof(aclrtBinaryLoadOptions, numOpt));
