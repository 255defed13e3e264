#include "model/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {

absl::StatusOr<MappedFile> MapFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return Invalid("cannot open it: ", std::strerror(errno));
  const absl::Cleanup closer = [&] { close(file); };
  struct stat facts = {};
  if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode)) return Invalid("it is no regular file");
  const auto size = static_cast<size_t>(facts.st_size);
  if (size == 0) return MappedFile();
  void* const start = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) return Invalid("cannot map it: ", std::strerror(errno));
  return MappedFile{{static_cast<const char*>(start), size},
                    std::shared_ptr<void>(start, [size](void* at) { munmap(at, size); })};
}

}  // namespace crossfuse
