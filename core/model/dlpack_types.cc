#include "crossfuse/internal/dlpack_types.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

constexpr int32_t kHost = 1;
// Pinned memory has types of its own.
constexpr int32_t kHostTypes[] = {kHost, 3, 11};

}  // namespace

DLPackPlace PlaceOf(const Device* device) {
  if (!device) return {kHost, 0};
  DLPackPlace place{.index = device->index()};
  if (!absl::SimpleAtoi(device->Query(XF_QUERY_DLPACK_TYPE).value_or(""), &place.type)) return {};
  return place;
}

absl::StatusOr<Device*> FindHome(DLPackPlace place, Device* device) {
  if (std::ranges::count(kHostTypes, place.type) > 0) return nullptr;
  if (!device || device->host_memory()) return Invalid("it is not in host memory");
  if (const DLPackPlace own = PlaceOf(device); own.type != 0 && own == place) return device;
  return Invalid("it is neither in host memory nor on ", device->id(), ", but on DLPack's device ",
                 place.index, " of type ", place.type);
}

}  // namespace crossfuse
