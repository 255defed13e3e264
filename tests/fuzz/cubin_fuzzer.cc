// libFuzzer's entry to what the CUDA simulator reads: a cubin, or else the PTX inside one.
#include <elf.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "fault.h"
#include "ptx/cubin.h"
#include "ptx/syntax.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace crossfuse::cudasim;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    if (size < sizeof(Elf64_Ehdr) || !bytes.starts_with(ELFMAG)) {
      ParsePtx(bytes);
      return 0;
    }
    // The driver API passes no size, so the caller vouches for the one in the header.
    Elf64_Ehdr header;
    std::memcpy(&header, data, sizeof(header));
    if (header.e_shoff > size || header.e_shnum * sizeof(Elf64_Shdr) > size - header.e_shoff) {
      return -1;
    }
    ReadCubin(data);
  } catch (const Fault& fault) {
    if (fault.message.empty()) std::abort();
  }
  return 0;
}
