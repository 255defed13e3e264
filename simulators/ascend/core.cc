#include "core.h"

#include <algorithm>
#include <cstring>

namespace crossfuse::ascendsim {
namespace {

constexpr const char* kPipes[] = {"S", "V", "MTE2", "MTE3"};

Core* running = nullptr;  // The runtime's lock is held while a kernel runs.

void Merge(std::array<uint32_t, 4>& into, const std::array<uint32_t, 4>& from) {
  for (int pipe = 0; pipe < 4; ++pipe) into[pipe] = std::max(into[pipe], from[pipe]);
}

}  // namespace

Core::Core(int buffer_bytes, const simulator::Memory& memory)
    : memory_(memory), buffer_(buffer_bytes), history_(buffer_bytes / kBlock) {}

Core& Core::Running() { return *running; }

void Core::Start(int device, int block, int blocks) {
  running = this;
  device_ = device, block_ = block, blocks_ = blocks;
  std::ranges::fill(buffer_, static_cast<char>(simulator::kPoison));
  std::ranges::fill(history_, History{});
  last_allocation_ = {}, issued_ = {}, finished_ = {};
  for (auto& from : flags_) {
    for (auto& to : from) std::ranges::fill(to, std::nullopt);
  }
}

void Core::Finish() {
  for (int from = 0; from < 4; ++from) {
    for (int to = 0; to < 4; ++to) {
      for (int id = 0; id < 8; ++id) {
        if (!flags_[from][to][id]) continue;
        Violation("the kernel ended with event %d of %s_%s still set", id, kPipes[from],
                  kPipes[to]);
      }
    }
  }
}

void Core::Flag(bool set, int from, int to, int id) {
  if (id < 0 || id > 7) Violation("there is no event %d; they go from 0 to 7", id);
  std::optional<Clock>& flag = flags_[from][to][id];
  if (set && flag) {
    Violation("event %d of %s_%s is set twice with no wait between", id, kPipes[from], kPipes[to]);
  }
  if (!set && !flag) {
    Violation("waiting for event %d of %s_%s, which is not set, would never end", id, kPipes[from],
              kPipes[to]);
  }
  if (set) {
    flag = finished_[from];
    (*flag)[from] = issued_[from];
  } else {
    Merge(finished_[to], *flag);
    flag.reset();
  }
}

void Core::Barrier(int pipe) {
  if (pipe == sim_all) return finished_.fill(issued_);
  finished_[pipe][pipe] = issued_[pipe];
}

void Core::Issue(sim_pipe pipe, const char* name) {
  pipe_ = pipe, name_ = name;
  ++issued_[pipe];
  if (pipe == sim_scalar) {
    finished_[pipe][pipe] = issued_[pipe];
    return;
  }
  // The scalar unit issues everything, so its waits hold up the other pipes too.
  Clock waited = finished_[sim_scalar];
  waited[sim_scalar] = 0;
  Merge(finished_[pipe], waited);
}

void Core::CheckRange(size_t address, size_t bytes) const {
  if (address + bytes <= buffer_.size()) return;
  Violation("%s reaches byte %zu of a unified buffer of %zu", name_, address + bytes,
            buffer_.size());
}

char* Core::Operand(const sim_operand& tensor, size_t bytes, int alignment) {
  if (tensor.address % alignment != 0) {
    Violation("%s has an operand at %u, which is not aligned to %d", name_, tensor.address,
              alignment);
  }
  const size_t size = size_t{tensor.size} * kTypes[tensor.type].size;
  CheckRange(tensor.address, size);
  if (bytes > size) Violation("%s uses %zu bytes of a tensor of %zu", name_, bytes, size);
  return buffer_.data() + tensor.address;
}

void Core::Hazard(const char* verb, size_t block, int other, const char* other_verb) const {
  Violation("%s on pipe %s %s byte %zu of the unified buffer, which pipe %s may still be %s", name_,
            kPipes[pipe_], verb, block * kBlock, kPipes[other], other_verb);
}

void Core::Read(size_t address, size_t bytes) {
  CheckRange(address, bytes);
  const Clock finished = finished_[pipe_];
  const uint32_t now = issued_[pipe_];
  for (size_t block = address / kBlock; block * kBlock < address + bytes; ++block) {
    History& history = history_[block];
    if (history.written > finished[history.writer])
      Hazard("reads", block, history.writer, "writing");
    // Vector instructions may run over the unused end of a tile. What they compute there is poison.
    if (history.written == 0 && pipe_ != sim_vector) {
      Violation("%s reads byte %zu of the unified buffer, which nothing has written", name_,
                block * kBlock);
    }
    history.read[pipe_] = now;
  }
}

void Core::Write(size_t address, size_t bytes) {
  CheckRange(address, bytes);
  const Clock finished = finished_[pipe_];
  const uint32_t now = issued_[pipe_];
  for (size_t block = address / kBlock; block * kBlock < address + bytes; ++block) {
    History& history = history_[block];
    const auto own = [&](int pipe, uint32_t time) { return pipe == pipe_ && time == now; };
    if (history.written > finished[history.writer] && !own(history.writer, history.written)) {
      Hazard("writes", block, history.writer, "writing");
    }
    for (int pipe = 0; pipe < 4; ++pipe) {
      if (history.read[pipe] > finished[pipe] && !own(pipe, history.read[pipe])) {
        Hazard("writes", block, pipe, "reading");
      }
    }
    history.written = now, history.writer = pipe_;
  }
}

void Core::ClobberReserved() {
  const size_t start = buffer_.size() - kReservedBytes;
  Write(start, kReservedBytes);
  std::memset(&buffer_[start], simulator::kPoison, kReservedBytes);
}

void* Core::Local(const sim_operand& tensor, unsigned index, bool write) {
  Issue(sim_scalar, write ? "SetValue" : "GetValue");
  const size_t size = kTypes[tensor.type].size, offset = index * size;
  char* const start = Operand(tensor, offset + size);
  write ? Write(tensor.address + offset, size) : Read(tensor.address + offset, size);
  return start + offset;
}

void Core::CheckGlobal(const char* address, size_t bytes) {
  if (last_allocation_.Holds(address, bytes)) return;
  const simulator::Allocation* allocation = memory_.Find(address);
  if (allocation == nullptr || allocation->owner != device_ || !allocation->Holds(address, bytes)) {
    Violation("%s touches %zu bytes that are not all this device's memory, at %s", name_, bytes,
              memory_.Describe(address));
  }
  last_allocation_ = *allocation;
}

void* Core::Global(void* address, int type, bool write) {
  Issue(sim_scalar, write ? "WriteGmByPassDCache" : "ReadGmByPassDCache");
  if (!kTypes[type].is_integer) Violation("%s does not take %s", name_, kTypes[type].name);
  if (reinterpret_cast<uintptr_t>(address) % kTypes[type].size != 0) {
    Violation("%s has an address that is not aligned to %d", name_, kTypes[type].size);
  }
  CheckGlobal(static_cast<char*>(address), kTypes[type].size);
  traffic.scalar += kTypes[type].size;
  return address;
}

void Core::Transfer(bool store, sim_operand local, char* global, const sim_transfer& transfer) {
  Issue(store ? sim_store : sim_load, "DataCopyPad");
  const size_t size = kTypes[local.type].size, left = transfer.left * size,
               right = transfer.right * size;
  if (transfer.count > 4095)
    Violation("DataCopyPad has %u blocks; the most is 4095", transfer.count);
  if (transfer.bytes > 2097151 || transfer.bytes % size != 0) {
    Violation("DataCopyPad cannot move blocks of %u bytes of %s", transfer.bytes,
              kTypes[local.type].name);
  }
  if (left > kBlock || right > kBlock) Violation("DataCopyPad pads by more than 32 bytes");
  if (transfer.count == 0 || transfer.bytes == 0) return;
  const size_t padded = (left + transfer.bytes + right + kBlock - 1) / kBlock * kBlock;
  const size_t pitch = padded + size_t{transfer.local_gap} * kBlock;
  char* const start = Operand(local, (transfer.count - 1) * pitch + padded);
  for (size_t i = 0; i < transfer.count; ++i) {
    char* const far = global + i * (size_t{transfer.bytes} + transfer.global_gap);
    char* const near = start + i * pitch;
    CheckGlobal(far, transfer.bytes);
    if (store) {
      Read(local.address + i * pitch, transfer.bytes);
      std::memcpy(far, near, transfer.bytes);
      continue;
    }
    Write(local.address + i * pitch, padded);
    // The padding has the given value only if some was asked for.
    const bool defined = transfer.pad && left + right > 0;
    const uint64_t filler = defined ? transfer.value : ~uint64_t{0};
    for (size_t at = 0; at < left; at += size) std::memcpy(near + at, &filler, size);
    std::memcpy(near + left, far, transfer.bytes);
    for (size_t at = left + transfer.bytes; at < padded; at += size)
      std::memcpy(near + at, &filler, size);
  }
  (store ? traffic.stored : traffic.loaded) += uint64_t{transfer.count} * transfer.bytes;
}

}  // namespace crossfuse::ascendsim

using crossfuse::ascendsim::Core;

long __sim_block(bool count) { return Core::Running().Block(count); }
void __sim_flag(bool set, int from, int to, int id) { Core::Running().Flag(set, from, to, id); }
void __sim_barrier(int pipe) { Core::Running().Barrier(pipe); }
void* __sim_local(const sim_operand* tensor, unsigned index, bool write) {
  return Core::Running().Local(*tensor, index, write);
}
void* __sim_global(void* address, int type, bool write) {
  return Core::Running().Global(address, type, write);
}
void __sim_transfer(bool store, sim_operand local, char* global, sim_transfer transfer) {
  Core::Running().Transfer(store, local, global, transfer);
}
