#include "outputs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/lines.h"
#include "crossfuse/internal/model_file.h"
#include "tensor_files.h"

namespace crossfuse::cli {
namespace {

namespace fs = std::filesystem;

absl::Status CannotWrite(const std::string& path, int error = errno) {
  return Invalid("cannot write ", path, ": ", std::strerror(error));
}

// Where a write to some path goes.
struct Target {
  fs::path path;  // Absolute, and no link unless it is a stream's.
  bool exists = false;
  struct stat status = {};
  // A pipe, a device, or a file that is open already, which a rename would not reach.
  bool is_stream = false;
  std::FILE* standard = nullptr;  // If the command's own text goes there too.
};

absl::StatusOr<Target> Resolve(const std::string& path) {
  Target target;
  target.exists = stat(path.c_str(), &target.status) == 0;
  if (!target.exists && errno != ENOENT) return CannotWrite(path);
  for (std::FILE* stream : {stderr, stdout}) {
    struct stat open = {};
    if (target.exists && fstat(fileno(stream), &open) == 0 && open.st_dev == target.status.st_dev &&
        open.st_ino == target.status.st_ino) {
      target.standard = stream;
    }
  }
  target.is_stream = target.standard || (target.exists && !S_ISREG(target.status.st_mode));
  // One link at a time, since the last may lead to no file yet. A loop has failed above.
  std::error_code error, absent;
  for (target.path = fs::absolute(path, error); !error;) {
    const fs::path folder = fs::weakly_canonical(target.path.parent_path(), error);
    target.path = folder / target.path.filename();
    target.is_stream |= absl::StartsWith(folder.native(), "/proc/");  // As /dev/fd/3 is.
    if (error || target.is_stream || !fs::is_symlink(target.path, absent)) break;
    target.path = folder / fs::read_symlink(target.path, error);
  }
  if (error) return CannotWrite(path, error.value());
  return target;
}

// The first word that is not in a comment.
std::string FirstWord(std::istream& text) {
  constexpr int kLongest = 16;
  std::string word;
  while (text >> std::ws && text.peek() == '#') {
    for (char c = 0; text.get(c) && c != '\n' && c != '\r';) continue;
  }
  text.width(kLongest);
  text >> word;
  return word;
}

// By its contents, or by its name if they do not tell, as for a graph with a mistake at its start.
FileKind KindOf(const std::string& path, const Target& target) {
  if (target.status.st_size == 0) return FileKind::kOther;
  std::ifstream file(path, std::ios::binary);
  std::string start(16, '\0');
  file.read(start.data(), std::ssize(start));
  if (StartsLikeTensors(start)) return FileKind::kTensors;
  if (absl::StartsWith(start, "\177ELF")) return FileKind::kCompiled;
  if (absl::StartsWith(start, kModelMagic)) return FileKind::kModel;
  file.clear();
  file.seekg(absl::StartsWith(start, kByteOrderMark) ? kByteOrderMark.size() : 0);
  const std::string word = FirstWord(file);
  if (absl::StartsWith(word, "{")) return FileKind::kJson;
  if (absl::StartsWith(word, "<")) return FileKind::kOther;
  const fs::path ending = target.path.extension();
  if (word == "crossfuse" || ending == ".xf") return FileKind::kGraph;
  if (word == "unsupported" || word == "fail" || ending == ".expectations") {
    return FileKind::kExpectations;
  }
  return ending == ".npy" || ending == ".safetensors" ? FileKind::kTensors : FileKind::kOther;
}

absl::Status CheckKind(const std::string& path, FileKind held, FileKind kind) {
  constexpr const char* kNames[] = {"",         "a graph", "tensors", "JSON", "expectations",
                                    "a binary", "a model"};
  // A plugin's source and artifact may be in any form.
  if (held == FileKind::kOther || held == kind ||
      (kind == FileKind::kCompiled && held == FileKind::kJson)) {
    return absl::OkStatus();
  }
  return Invalid("will not replace ", path, ", which holds ", kNames[static_cast<int>(held)],
                 ", with another kind of file");
}

bool WriteAll(std::FILE* file, absl::string_view contents) {
  return std::fwrite(contents.data(), 1, contents.size(), file) == contents.size() &&
         std::fflush(file) == 0;
}

absl::Status WriteStream(const std::string& path, const Target& target,
                         absl::string_view contents) {
  std::fflush(stdout);
  std::FILE* const file = target.standard ? target.standard : std::fopen(path.c_str(), "wb");
  const absl::Status status =
      file && WriteAll(file, contents) ? absl::OkStatus() : CannotWrite(path);
  if (file && !target.standard) std::fclose(file);
  return status;
}

mode_t ModeOfNewFiles() {
  const mode_t mask = umask(0);
  umask(mask);
  return 0666 & ~mask;
}

// Fills the open file, gives it what it can of the target's owner and mode, and closes it.
absl::Status FillDraft(int descriptor, const std::string& path, const Target& target,
                       absl::string_view contents) {
  std::FILE* const file = fdopen(descriptor, "wb");
  if (!file) return CannotWrite(path);
  const absl::Cleanup close = [&] { std::fclose(file); };
  // Only root may give a file away, and some file systems have no modes.
  const struct stat& old = target.status;
  if (target.exists && fchown(descriptor, old.st_uid, old.st_gid) != 0) {
    std::ignore = fchown(descriptor, std::numeric_limits<uid_t>::max(), old.st_gid);
  }
  fchmod(descriptor, target.exists ? old.st_mode & 0777 : ModeOfNewFiles());
  return WriteAll(file, contents) && fsync(descriptor) == 0 ? absl::OkStatus() : CannotWrite(path);
}

}  // namespace

absl::Status Outputs::Reserve(const std::string& path, FileKind kind) {
  if (path.empty()) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const Target target, Resolve(path));
  if (S_ISDIR(target.status.st_mode) || !target.path.has_filename()) {
    return CannotWrite(path, EISDIR);
  }
  if (S_ISREG(target.status.st_mode) && !target.standard) {
    for (const std::string& input : inputs_) {
      if (std::error_code error; fs::equivalent(path, input, error)) {
        return Invalid("will not replace ", path, ", which this command reads");
      }
    }
    XF_RETURN_IF_ERROR(CheckKind(path, KindOf(path, target), kind));
  }
  if (target.exists && !target.standard && access(path.c_str(), W_OK) != 0) {
    return CannotWrite(path);
  }
  if (target.is_stream) return absl::OkStatus();
  if (folders_.contains(target.path) || !reserved_.insert(target.path).second) {
    return Invalid("two outputs would both be written to ", path);
  }
  const fs::path folder = target.path.parent_path();
  if (access(folder.c_str(), W_OK | X_OK) == 0 || (errno == ENOENT && folders_.contains(folder))) {
    return absl::OkStatus();
  }
  return CannotWrite(absl::StrCat(path, " in the folder ", folder.native()));
}

absl::Status Outputs::ReserveFolder(const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const Target target, Resolve(path + "/"));
  for (fs::path folder = target.path; folder.has_relative_path();) {
    folders_.insert(folder = folder.parent_path());
  }
  return absl::OkStatus();
}

absl::Status Outputs::Write(const Files& files) const {
  struct Draft {
    const std::string* name;
    std::string path, target;
  };
  std::vector<Draft> drafts;
  const absl::Cleanup discard = [&] {
    for (const Draft& draft : drafts) unlink(draft.path.c_str());
  };
  for (const auto& [path, contents] : files) {
    if (path.empty()) continue;
    XF_ASSIGN_OR_RETURN(const Target target, Resolve(path));
    if (target.is_stream) {
      XF_RETURN_IF_ERROR(WriteStream(path, target, contents));
      continue;
    }
    std::error_code error;
    const fs::path folder = target.path.parent_path();
    if (folders_.contains(folder)) fs::create_directories(folder, error);
    if (error) return CannotWrite(path, error.value());
    std::string draft = folder / ".crossfuse_XXXXXX";
    const int descriptor = mkstemp(draft.data());
    if (descriptor < 0) return CannotWrite(path);
    drafts.push_back({&path, std::move(draft), target.path});
    XF_RETURN_IF_ERROR(FillDraft(descriptor, path, target, contents));
  }
  for (; !drafts.empty(); drafts.pop_back()) {
    const Draft& draft = drafts.back();
    if (std::rename(draft.path.c_str(), draft.target.c_str()) != 0) return CannotWrite(*draft.name);
  }
  return absl::OkStatus();
}

absl::Status Outputs::Write(const std::string& path, std::string contents) const {
  Files files;
  files.emplace_back(path, std::move(contents));
  return Write(files);
}

}  // namespace crossfuse::cli
