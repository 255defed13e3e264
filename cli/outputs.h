// The files that one command writes.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace crossfuse::cli {

// What a file holds. kOther is whatever the command cannot read, such as a page or a picture.
enum class FileKind : uint8_t { kOther, kGraph, kTensors, kJson, kExpectations, kCompiled, kModel };

// A command reserves each path before it starts work, so that a slip such as `--junit *.xf` costs
// neither a file nor a long run. Every method ignores an empty path.
class Outputs {
 public:
  // No output may replace one of `inputs`.
  explicit Outputs(std::vector<std::string> inputs = {}) : inputs_(std::move(inputs)) {}

  // Fails if the path cannot be written, is reserved already, or holds another kind of file that
  // the command can read.
  absl::Status Reserve(const std::string& path, FileKind kind);
  // The folder is made when something is written. Reserve it before the files in it.
  absl::Status ReserveFolder(const std::string& path);

  // Paths with their contents. Each file is written beside its target, and all are renamed once all
  // are whole, so a failure leaves the old ones. A pipe, a device or a descriptor is written to.
  using Files = std::vector<std::pair<std::string, std::string>>;
  absl::Status Write(const Files& files) const;
  absl::Status Write(const std::string& path, std::string contents) const;

 private:
  std::vector<std::string> inputs_;
  std::set<std::string> reserved_, folders_;  // With every link followed.
};

}  // namespace crossfuse::cli
