// Builds kernel descriptions by hand, and runs them through the plugin's C interface.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/internal/section_builder.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse::cpu_test {

// A kernel of one section. Each load and store gets a buffer of its own.
class Builder {
 public:
  // The first `parallel` extents are the parallel ones. With `symbolic`, they are all symbols.
  Builder(const std::vector<int64_t>& extents, int parallel, bool symbolic = false);

  Expr axis(int i) const { return section().axis(i); }
  Expr extent(int i) const { return section().extents[i]; }
  // The index of a dense tensor with these axes, the last of which is contiguous.
  Expr Dense(const std::vector<int>& axes) const;

  int32_t Add(Instr instr) { return builder().Add(std::move(instr)); }
  int32_t Constant(DType dtype, double value) {
    return builder().Constant(Literal::FromDouble(dtype, value));
  }
  int32_t Load(DType dtype, const Expr& index, Guard guard = {});
  int32_t Apply(Op op, const std::vector<int32_t>& operands) {
    return builder().Apply(op, operands);
  }
  int32_t Cast(int32_t x, DType dtype) { return builder().Cast(x, dtype); }
  // A loaded index, checked against the limit.
  Expr Indirect(const Expr& index, const Expr& limit);
  int32_t Reduce(Stage::Kind kind, Combiner combiner, const std::vector<int32_t>& operands) {
    return builder().Reduce(combiner, operands, kind);
  }
  // Result 1 of the stage whose result 0 is given.
  int32_t Second(int32_t first) { return builder().Result(section().body[first].ref, 1); }
  Store& Write(int32_t value, const Expr& index, Store::Scope scope = Store::Scope::kElement);
  // Stores over what `load` read.
  void Overwrite(int32_t load, int32_t value);

  SectionBuilder builder() { return SectionBuilder(section()); }
  Section& section() { return kernel.sections[0]; }
  const Section& section() const { return kernel.sections[0]; }

  Kernel kernel;
  std::vector<int64_t> symbols;
};

// Memory that lies against an inaccessible page, after its end or else before its start.
class Memory {
 public:
  Memory(DType dtype, int64_t size, bool guard_end = true);

  int64_t size() const { return size_; }
  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  double Get(int64_t i) const;
  void Set(int64_t i, double value);

 private:
  DType dtype_;
  int64_t size_;
  std::shared_ptr<char> mapping_;
  char* data_;
};

// A kernel that is compiled and prepared for one set of sizes.
class Runner {
 public:
  // An empty variant is the one that select gives.
  static absl::StatusOr<Runner> Create(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                       const std::string& target = "", std::string variant = "");
  // The tiles are dealt to this many pretended threads, which run last first.
  absl::Status Run(const std::vector<Memory>& buffers, int threads = 3,
                   int64_t run_input_bytes = 0) const;

  // How often the last run asked for threads.
  static int parallel_calls();

 private:
  std::shared_ptr<xf_executable> executable_;
  std::string record_;
  int64_t workspace_size_ = 0;
};

const std::string& DeviceTarget();
// The same without its caches, so that tests see the same schedules on every machine of one vector
// width. Below and in Runner, an empty target stands for this.
std::string TestTarget();

absl::StatusOr<std::vector<std::string>> Candidates(const Kernel& kernel,
                                                    const std::vector<int64_t>& symbols,
                                                    const std::string& target = "");
absl::StatusOr<std::string> Select(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                   const std::string& target = "");
// The generated code, as text.
absl::StatusOr<std::string> Source(const Kernel& kernel, const std::string& variant,
                                   const std::string& target = "");
// The same, as an object file.
absl::StatusOr<std::string> Artifact(const Kernel& kernel, const std::string& variant,
                                     const std::string& target = "");
absl::Status LoadArtifact(const Kernel& kernel, const std::string& variant,
                          const std::string& artifact);

}  // namespace crossfuse::cpu_test
