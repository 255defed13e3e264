// Links relocatable objects into this process.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace llvm::orc {
class JITDylib;
}

namespace crossfuse::cpu {

// One object's code, which is freed with it. Thread-safe.
class LinkedCode {
 public:
  static absl::StatusOr<std::unique_ptr<LinkedCode>> Link(absl::string_view object);
  ~LinkedCode();
  LinkedCode(const LinkedCode&) = delete;
  LinkedCode& operator=(const LinkedCode&) = delete;

  absl::StatusOr<void*> Find(const std::string& name) const;

 private:
  explicit LinkedCode(llvm::orc::JITDylib& library) : library_(library) {}

  llvm::orc::JITDylib& library_;
};

}  // namespace crossfuse::cpu
