// An object becomes one mapping: its sections, and then a stub for each of its symbols. The mapping
// is written, and then made executable and read-only.
#include "runtime/linker.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"
#include "runtime/relocations.h"

namespace crossfuse::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint16_t kMachine = EM_X86_64;
#else
constexpr uint16_t kMachine = EM_AARCH64;
#endif
constexpr uint64_t kLeastPageBytes = 4096;

// A search of the whole process could find another SLEEF, such as PyTorch's.
void* FindInOwnLibraries(const char* name) {
  static void* const self = [] {
    Dl_info info = {};
    dladdr(reinterpret_cast<void*>(&FindInOwnLibraries), &info);
    return dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return dlsym(self, name);
}

absl::Status Malformed() { return Invalid("it is malformed"); }

// The object may have any alignment, so its tables are copied.
template <typename Entry>
std::vector<Entry> ReadTable(absl::string_view bytes) {
  std::vector<Entry> table(bytes.size() / sizeof(Entry));
  if (!table.empty()) std::memcpy(table.data(), bytes.data(), table.size() * sizeof(Entry));
  return table;
}

struct Section {
  Elf64_Shdr header;
  absl::string_view bytes;
  std::optional<uint64_t> offset;  // In the image, if it is loaded.
};

absl::StatusOr<std::vector<Section>> ReadSections(absl::string_view object) {
  if (object.size() < sizeof(Elf64_Ehdr) || !absl::StartsWith(object, ELFMAG)) {
    return Invalid("it is no ELF object");
  }
  const Elf64_Ehdr file = ReadTable<Elf64_Ehdr>(object.substr(0, sizeof(Elf64_Ehdr)))[0];
  if (file.e_ident[EI_CLASS] != ELFCLASS64 || file.e_type != ET_REL || file.e_machine != kMachine) {
    return Invalid("it is no relocatable object for this machine");
  }
  const auto is_within = [&](uint64_t offset, uint64_t size) {
    return offset <= object.size() && size <= object.size() - offset;
  };
  const uint64_t table_bytes = file.e_shnum * sizeof(Elf64_Shdr);
  if (!is_within(file.e_shoff, table_bytes)) return Malformed();
  std::vector<Section> sections;
  for (const auto& header : ReadTable<Elf64_Shdr>(object.substr(file.e_shoff, table_bytes))) {
    if (header.sh_type == SHT_NOBITS) return Invalid("it has variables");
    if (!is_within(header.sh_offset, header.sh_size)) return Malformed();
    sections.push_back({header, object.substr(header.sh_offset, header.sh_size)});
  }
  return sections;
}

class Image final : public Library {
 public:
  explicit Image(std::vector<Section> sections) : sections_(std::move(sections)) {}
  ~Image() override {
    if (base_) munmap(base_, size_);
  }

  absl::Status Load() {
    const auto table = std::ranges::find(sections_, uint32_t{SHT_SYMTAB},
                                         [](const Section& s) { return s.header.sh_type; });
    if (table == sections_.end() || table->header.sh_link >= sections_.size()) return Malformed();
    const auto symbols = ReadTable<Elf64_Sym>(table->bytes);
    XF_RETURN_IF_ERROR(Map(symbols.size()));
    for (const Elf64_Sym& symbol : symbols) {
      XF_RETURN_IF_ERROR(Resolve(symbol, sections_[table->header.sh_link].bytes));
    }
    for (const Section& section : sections_) {
      if (section.header.sh_type == SHT_RELA) XF_RETURN_IF_ERROR(Apply(section));
    }
    sections_ = {};  // They point into the object.
    symbols_ = {};
    __builtin___clear_cache(base_, base_ + size_);
    if (mprotect(base_, size_, PROT_READ | PROT_EXEC) != 0) return Failure("make it executable");
    return absl::OkStatus();
  }

  absl::StatusOr<void*> Find(const std::string& symbol) const override {
    const auto found = exported_.find(symbol);
    if (found == exported_.end()) return Invalid("a kernel's object lacks ", symbol);
    return found->second;
  }

 private:
  struct Symbol {
    char* address = nullptr;  // Null if it is in no section that is loaded.
    bool is_external = false;
  };

  static absl::Status Failure(const char* action) {
    const int error = errno;
    const std::string message = absl::StrCat("cannot ", action, ": ", std::strerror(error));
    return error == ENOMEM ? absl::ResourceExhaustedError(message) : absl::InternalError(message);
  }

  static uint64_t AlignUp(uint64_t x, uint64_t step) { return (x + step - 1) / step * step; }
  static uint64_t Address(const char* at) { return reinterpret_cast<uintptr_t>(at); }
  char* Stub(size_t symbol) const { return base_ + stubs_ + symbol * kStubBytes; }

  absl::Status Map(size_t symbols) {
    for (Section& section : sections_) {
      if (!(section.header.sh_flags & SHF_ALLOC)) continue;
      const uint64_t alignment = std::max<uint64_t>(section.header.sh_addralign, 1);
      if (!std::has_single_bit(alignment) || alignment > kLeastPageBytes) return Malformed();
      section.offset = AlignUp(size_, alignment);
      size_ = *section.offset + section.bytes.size();
    }
    stubs_ = AlignUp(size_, kStubBytes);
    size_ = stubs_ + symbols * kStubBytes;
    void* const base =
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return Failure("map it");
    base_ = static_cast<char*>(base);
    for (const Section& section : sections_) {
      if (section.offset) std::ranges::copy(section.bytes, base_ + *section.offset);
    }
    return absl::OkStatus();
  }

  absl::Status Resolve(const Elf64_Sym& symbol, absl::string_view names) {
    if (names.find('\0', symbol.st_name) == names.npos) return Malformed();
    const char* const name = &names[symbol.st_name];
    Symbol found{.is_external = symbol.st_shndx == SHN_UNDEF && *name};
    if (found.is_external) {
      found.address = static_cast<char*>(FindInOwnLibraries(name));
      if (!found.address) return Invalid("no library of the plugin's has ", name);
    } else if (symbol.st_shndx < sections_.size()) {
      const Section& section = sections_[symbol.st_shndx];
      if (symbol.st_value > section.bytes.size()) return Malformed();
      if (section.offset) found.address = base_ + *section.offset + symbol.st_value;
      if (found.address && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL) {
        exported_.emplace(name, found.address);
      }
    }
    WriteStub(kMachine, Address(found.address), Stub(symbols_.size()));
    symbols_.push_back(found);
    return absl::OkStatus();
  }

  absl::Status Apply(const Section& table) {
    if (table.header.sh_info >= sections_.size()) return Malformed();
    const Section& patched = sections_[table.header.sh_info];
    if (!patched.offset) return absl::OkStatus();
    const absl::Span<char> bytes(base_ + *patched.offset, patched.bytes.size());
    for (const Elf64_Rela& entry : ReadTable<Elf64_Rela>(table.bytes)) {
      const size_t symbol = ELF64_R_SYM(entry.r_info);
      if (symbol >= symbols_.size() || !symbols_[symbol].address || entry.r_offset > bytes.size()) {
        return Malformed();
      }
      const Relocation relocation{.type = static_cast<uint32_t>(ELF64_R_TYPE(entry.r_info)),
                                  .place = Address(bytes.data()) + entry.r_offset,
                                  .symbol = Address(symbols_[symbol].address),
                                  .addend = entry.r_addend,
                                  .stub = Address(Stub(symbol)),
                                  .is_external = symbols_[symbol].is_external};
      XF_RETURN_IF_ERROR(Relocate(kMachine, relocation, bytes.subspan(entry.r_offset)));
    }
    return absl::OkStatus();
  }

  std::vector<Section> sections_;
  std::vector<Symbol> symbols_;
  std::map<std::string, void*> exported_;
  char* base_ = nullptr;
  uint64_t size_ = 0, stubs_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Library>> Link(absl::string_view object) {
  constexpr absl::string_view kContext = "cannot link a kernel";
  absl::StatusOr<std::vector<Section>> sections = ReadSections(object);
  XF_RETURN_IF_ERROR(WithContext(sections.status(), kContext));
  auto image = std::make_unique<Image>(*std::move(sections));
  XF_RETURN_IF_ERROR(WithContext(image->Load(), kContext));
  return image;
}

}  // namespace crossfuse::cpu
