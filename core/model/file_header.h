// The first bytes of a saved model. The index follows, and then the data.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "crossfuse/internal/model_file.h"

namespace crossfuse {

static_assert(std::endian::native == std::endian::little);

inline constexpr uint64_t kBlobAlignment = 64;

struct FileHeader {
  // The line ends show a copy that was made as text.
  std::array<char, 8> magic = {'\x89', 'X', 'F', 'M', '\r', '\n', '\x1a', '\n'};
  uint64_t version = kModelFormatVersion;
  uint64_t file_size = 0;
  uint64_t index_size = 0, index_checksum = 0;
  std::array<uint64_t, 3> unused = {};
};
static_assert(sizeof(FileHeader) == kBlobAlignment);

inline uint64_t AlignBlob(uint64_t offset) {
  return (offset + kBlobAlignment - 1) / kBlobAlignment * kBlobAlignment;
}

}  // namespace crossfuse
