#include "simt/packing.h"

#include "absl/strings/str_join.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {

using absl::StrCat;

std::string ChunkType(DType dtype, int width) {
  if (width == 1) return std::string(MemoryTypeName(dtype));
  const int bytes = width * ByteSize(dtype);
  return bytes <= 4 ? StrCat("u", bytes * 8) : StrCat("u32x", bytes / 4);
}

std::string Pack(DType dtype, const Lanes& values, int first, int width) {
  if (width == 1) return At(values, first);
  const int size = ByteSize(dtype);
  std::vector<std::string> words;
  for (int element = 0; element < width; ++element) {
    const std::string bits = ToBits(dtype, At(values, first + element));
    if (size == 8) {
      words.push_back("(u32)" + bits);
      words.push_back(StrCat("(u32)(", bits, " >> 32)"));
    } else if (element * size % 4 == 0) {
      words.push_back(bits);
    } else {
      absl::StrAppend(&words.back(), " | ", bits, " << ", element * size % 4 * 8);
    }
  }
  if (words.size() == 1) return StrCat("(", ChunkType(dtype, width), ")(", words[0], ")");
  return Call(StrCat("xf_words", words.size()), absl::StrJoin(words, ", "));
}

std::string ZeroChunk(int bytes) {
  if (bytes == 16) return "xf_words4(0, 0, 0, 0)";
  return bytes == 8 ? "xf_words2(0, 0)" : "0";
}

std::string Unpack(DType dtype, int width, const std::string& chunk, int element) {
  if (width == 1) return dtype == DType::kBool ? chunk + " != 0" : chunk;
  const int size = ByteSize(dtype);
  const int byte = element * size;
  const auto word = [&](int i) { return width * size <= 4 ? chunk : StrCat(chunk, kWordNames[i]); };
  if (size == 8) {
    return FromBits(dtype, StrCat("(u64)", word(byte / 4 + 1), " << 32 | ", word(byte / 4)));
  }
  if (byte % 4 == 0) return FromBits(dtype, word(byte / 4));
  return FromBits(dtype, StrCat(word(byte / 4), " >> ", byte % 4 * 8));
}

}  // namespace crossfuse::simt
