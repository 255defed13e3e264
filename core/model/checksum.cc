#define XXH_INLINE_ALL
#include <xxhash.h>

#include "crossfuse/internal/model_file.h"

namespace crossfuse {

uint64_t Checksum(absl::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace crossfuse
