// What the readers and writers of FlatBuffers share.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "flatbuffers/flatbuffers.h"

namespace crossfuse {

template <typename Root>
std::string FinishBuffer(flatbuffers::FlatBufferBuilder& out, flatbuffers::Offset<Root> root,
                         const char* identifier) {
  out.Finish(root, identifier);
  return std::string(reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize());
}

// The root table, in a copy that `aligned` then holds, or null if the bytes are no such buffer.
template <typename Root>
const Root* VerifyBuffer(absl::string_view bytes, const char* identifier,
                         std::vector<uint64_t>& aligned) {
  constexpr size_t kHeaderSize = 8;
  if (bytes.size() < kHeaderSize || bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) return nullptr;
  aligned.resize(bytes.size() / 8 + 1);
  std::memcpy(aligned.data(), bytes.data(), bytes.size());
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(aligned.data()), bytes.size());
  return verifier.VerifyBuffer<Root>(identifier) ? flatbuffers::GetRoot<Root>(aligned.data())
                                                 : nullptr;
}

}  // namespace crossfuse
