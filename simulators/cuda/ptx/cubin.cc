#include "ptx/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "fault.h"

namespace crossfuse::cudasim {
namespace {

std::string_view Slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    Fail(CUDA_ERROR_INVALID_IMAGE, "the cubin is damaged: an offset points outside it");
  }
  return bytes.substr(offset, size);
}

template <typename T>
T ReadAt(std::string_view bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, Slice(bytes, offset, sizeof(T)).data(), sizeof(T));
  return value;
}

std::string StringAt(std::string_view table, uint64_t offset) {
  const std::string_view rest = Slice(table, offset, table.size() - offset);
  return std::string(rest.substr(0, rest.find('\0')));
}

// .nv.info is a list of records: a format byte, an attribute byte, and 16 bits that hold either
// the value or the size of the payload that follows.
void ReadResources(std::map<std::string, std::string_view>& sections, Cubin& cubin) {
  constexpr uint8_t kHasPayload = 4, kStackSize = 0x12, kRegisterCount = 0x2f;
  const std::string_view info = sections[".nv.info"];
  for (size_t at = 0; at + 4 <= info.size();) {
    const auto attribute = ReadAt<uint8_t>(info, at + 1);
    const size_t size = info[at] == kHasPayload ? ReadAt<uint16_t>(info, at + 2) : 0;
    if (size == 8 && (attribute == kStackSize || attribute == kRegisterCount)) {
      const auto symbol = ReadAt<Elf64_Sym>(sections[".symtab"],
                                            ReadAt<uint32_t>(info, at + 4) * sizeof(Elf64_Sym));
      Cubin::Resources& resources = cubin.resources[StringAt(sections[".strtab"], symbol.st_name)];
      (attribute == kStackSize ? resources.stack_bytes : resources.registers) =
          ReadAt<int32_t>(info, at + 8);
    }
    at += 4 + size;
  }
}

}  // namespace

Cubin ReadCubin(const void* image) {
  const char* start = static_cast<const char*>(image);
  if (std::strncmp(start, ELFMAG, SELFMAG) != 0) {
    Fail(CUDA_ERROR_INVALID_IMAGE, "the image is not a cubin; PTX and fat binaries are not taken");
  }
  const auto header = ReadAt<Elf64_Ehdr>({start, sizeof(Elf64_Ehdr)}, 0);
  if (header.e_machine != EM_CUDA || header.e_shentsize != sizeof(Elf64_Shdr) ||
      header.e_shstrndx >= header.e_shnum) {
    Fail(CUDA_ERROR_INVALID_IMAGE, "the image is an ELF file, but not a cubin");
  }
  // The table of section headers follows the sections' contents.
  const std::string_view file(start, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));
  const auto section = [&](int index) {
    return ReadAt<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  const auto contents = [&](const Elf64_Shdr& s) { return Slice(file, s.sh_offset, s.sh_size); };
  const std::string_view names = contents(section(header.e_shstrndx));
  std::map<std::string, std::string_view> sections;
  for (int i = 0; i < header.e_shnum; ++i) {
    const std::string name = StringAt(names, section(i).sh_name);
    if (name == ".nv_debug_ptx_txt" || name == ".nv.info" || name == ".symtab" ||
        name == ".strtab") {
      sections[name] = contents(section(i));
    }
  }

  Cubin cubin;
  cubin.ptx = sections[".nv_debug_ptx_txt"];
  if (cubin.ptx.empty()) {
    Fail(CUDA_ERROR_NOT_SUPPORTED, "the cubin embeds no PTX; compile it with -lineinfo");
  }
  std::replace(cubin.ptx.begin(), cubin.ptx.end(), '\0', '\n');
  ReadResources(sections, cubin);
  return cubin;
}

}  // namespace crossfuse::cudasim
