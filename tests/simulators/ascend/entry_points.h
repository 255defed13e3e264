// The simulator's functions, for tests that link it.
#pragma once

#include "ascend/acl.h"

namespace crossfuse::ascend::acl {
extern "C" {

#define XF_DECLARE(name, Result, ...) Result name(__VA_ARGS__);
XF_ACL_FUNCTIONS(XF_DECLARE)
XF_ACLRTC_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
Error aclrtSetDeviceSatMode(OverflowMode mode);
Error aclrtCreateStream(Handle* stream);
Error aclsimGetTraffic(uint64_t loaded_stored_scalar[3]);
}
}  // namespace crossfuse::ascend::acl
