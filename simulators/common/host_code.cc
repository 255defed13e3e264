#include "crossfuse/simulator/host_code.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::simulator {
namespace {

class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view contents = "") {
    path_ = absl::StrFormat("%s/crossfuse-XXXXXX", TextSetting("TMPDIR", "/tmp"));
    const int descriptor = mkostemp(path_.data(), O_CLOEXEC);
    created_ = descriptor >= 0;
    if (!created_ || write(descriptor, contents.data(), contents.size()) != contents.size()) {
      problem_ = absl::StrFormat("cannot write %s: %s", path_, std::strerror(errno));
    }
    if (created_) close(descriptor);
  }
  ~TemporaryFile() {
    if (created_) unlink(path_.c_str());
  }
  TemporaryFile(const TemporaryFile&) = delete;

  const char* path() const { return path_.c_str(); }
  const std::string& problem() const { return problem_; }

  std::string Read() const {
    std::ifstream file(path_, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string path_, problem_;
  bool created_;
};

// Runs a program with `input` as its stdin. Appends its stderr, or why it did not run, to `log`.
bool Execute(std::vector<const char*> command, const TemporaryFile& input, std::string& log) {
  const TemporaryFile errors;
  command.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, input.path(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, errors.path(), O_WRONLY, 0);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, command[0], &files, nullptr, const_cast<char**>(command.data()), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    log += absl::StrFormat("cannot run %s: %s", command[0], std::strerror(error));
    return false;
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  log += errors.Read();
  return status == 0;
}

}  // namespace

// Starting processes takes most of the time. With -c, Clang is one process and not three.
HostCode CompileForHost(std::string_view source, const std::vector<std::string>& options) {
  const TemporaryFile input(source), object, library;
  for (const TemporaryFile* file : {&input, &object, &library}) {
    if (!file->problem().empty()) return {.log = file->problem()};
  }
  // The source comes on stdin, so that no temporary name gets into the library.
  std::vector<const char*> compile = {CROSSFUSE_HOST_COMPILER, "-c", "-fPIC", "-o", object.path()};
  for (const std::string& option : options) compile.push_back(option.c_str());
  compile.insert(compile.end(), {"-x", "c++", "-"});
  Dl_info simulator;
  dladdr(reinterpret_cast<const void*>(&CompileForHost), &simulator);
  HostCode code;
  if (Execute(compile, input, code.log) &&
      Execute({CROSSFUSE_HOST_LINKER, "-shared", "-s", "-Bsymbolic", "--eh-frame-hdr", "-o",
               library.path(), object.path(), simulator.dli_fname},
              input, code.log)) {
    code.library = library.Read();
  }
  return code;
}

void* LoadHostCode(int code, const void* library) {
  if (std::memcmp(library, ELFMAG, SELFMAG) != 0) Fail(code, "the image is not an ELF file");
  Elf64_Ehdr header;
  std::memcpy(&header, library, sizeof(header));
  // Linkers put the table of sections last.
  const TemporaryFile file({static_cast<const char*>(library),
                            header.e_shoff + size_t{header.e_shnum} * header.e_shentsize});
  if (!file.problem().empty()) Fail(code, "%s", file.problem());
  void* const handle = dlopen(file.path(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) Fail(code, "the image was not compiled by this simulator: %s", dlerror());
  return handle;
}

}  // namespace crossfuse::simulator
