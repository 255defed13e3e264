#include "crossfuse/simulator/host_code.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::simulator {
namespace {

class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view contents = "") {
    const char* const folder = std::getenv("TMPDIR");
    path_ = Format("%s/crossfuse-XXXXXX", folder != nullptr && *folder != '\0' ? folder : "/tmp");
    const int descriptor = mkostemp(path_.data(), O_CLOEXEC);
    created_ = descriptor >= 0;
    if (!created_ || write(descriptor, contents.data(), contents.size()) != contents.size()) {
      problem_ = Format("cannot write %s: %s", path_.c_str(), std::strerror(errno));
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
    std::string contents;
    if (FILE* const file = std::fopen(path(), "rbe")) {
      char buffer[1 << 14];
      while (const size_t n = std::fread(buffer, 1, sizeof(buffer), file))
        contents.append(buffer, n);
      std::fclose(file);
    }
    return contents;
  }

 private:
  std::string path_, problem_;
  bool created_;
};

}  // namespace

HostCode CompileForHost(std::string_view source, const std::vector<std::string>& options) {
  const TemporaryFile input(source), output, log;
  for (const TemporaryFile* file : {&input, &output, &log}) {
    if (!file->problem().empty()) return {.log = file->problem()};
  }
  Dl_info simulator;
  dladdr(reinterpret_cast<const void*>(&CompileForHost), &simulator);
  std::vector<const char*> command = {
      CROSSFUSE_HOST_COMPILER, "-shared", "-fPIC", "-nostdlib", "-s", "-o", output.path()};
  if (sizeof(CROSSFUSE_HOST_LINKER) > 1) command.push_back(CROSSFUSE_HOST_LINKER);
  for (const std::string& option : options) command.push_back(option.c_str());
  command.insert(command.end(),
                 {"-x", "c++", "-", "-x", "none", simulator.dli_fname, "-lm", "-lgcc", nullptr});

  // The source comes on stdin, so that no temporary name gets into the library.
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, input.path(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log.path(), O_WRONLY, 0);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, command[0], &files, nullptr, const_cast<char**>(command.data()), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return {.log = Format("cannot run %s: %s", command[0], std::strerror(error))};
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {status == 0 ? output.Read() : "", log.Read()};
}

void* LoadHostCode(int code, const void* library) {
  if (std::memcmp(library, ELFMAG, SELFMAG) != 0) Fail(code, "the image is not an ELF file");
  Elf64_Ehdr header;
  std::memcpy(&header, library, sizeof(header));
  // Linkers put the table of sections last.
  const TemporaryFile file({static_cast<const char*>(library),
                            header.e_shoff + size_t{header.e_shnum} * header.e_shentsize});
  if (!file.problem().empty()) Fail(code, "%s", file.problem().c_str());
  void* const handle = dlopen(file.path(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) Fail(code, "the image was not compiled by this simulator: %s", dlerror());
  return handle;
}

}  // namespace crossfuse::simulator
