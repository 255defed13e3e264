// Finds data races in shared and global memory, whatever the order in which the threads happened to
// run, and reads of shared memory that nothing has written.

#pragma once

#include <cstdlib>
#include <memory>
#include <unordered_map>
#include <vector>

#include "machine/access.h"
#include "machine/causality.h"

namespace crossfuse::cudasim {

class RaceDetector {
 public:
  // `shared` holds the resident blocks' shared memory, in equal parts.
  RaceDetector(const Launch& launch, size_t blocks, std::span<const char> shared);

  Causality& causality() { return causality_; }
  void StartBlock(const Block& block);

  // These see some lanes of an access before it is made, and throw a Fault.
  void CheckShared(const Access& access, Mask lanes);
  void CheckGlobal(const Access& access, Mask lanes, const Allocation& allocation);

  void LandAsyncCopy(const Warp& warp, const Instruction& wait, const AsyncCopy& copy);

 private:
  // A time and a lane, or zero for none.
  using Stamp = uint32_t;

  // The history of as many bytes as the kernel's smallest store to shared memory. Of the earlier
  // readers, the one kept is the furthest from the last, so a barrier that is too narrow shows.
  struct ShadowCell {
    Stamp write, read, other_read;
  };
  struct Free {
    void operator()(Stamp* stamps) const { std::free(stamps); }
  };

  bool IsFull() const;
  // Does the fences that are part of an access around `check`, which gets the access's time.
  template <typename Check>
  void Ordered(const Access& access, bool record, Check check);
  bool Conflicts(Stamp earlier, const Access& access, int lane) const;
  void NoteRead(ShadowCell& cell, Stamp stamp, const Access& access, int lane) const;
  [[noreturn]] void Report(Stamp earlier, const char* kind, const Access& access, int lane) const;

  const Kernel& kernel_;
  const size_t warps_per_block_;
  Causality causality_;
  const char* const shared_;
  const size_t shared_stride_;
  std::vector<ShadowCell> shared_cells_;
  std::unordered_map<const Allocation*, std::unique_ptr<Stamp[], Free>> global_writes_;
};

}  // namespace crossfuse::cudasim
