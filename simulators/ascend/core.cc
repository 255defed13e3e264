#include "core.h"

#include <algorithm>
#include <cstring>

namespace crossfuse::ascendsim {
namespace {

constexpr const char* kPipeNames[] = {"S", "V", "MTE2", "MTE3", "MTE1", "M", "FIX"};

struct Space {
  const char* name;
  size_t start, bytes;

  size_t end() const { return start + bytes; }
};
// In the order of sim_space.
constexpr size_t kKiB = 1024;
constexpr Space kSpaces[] = {{"the unified buffer", 0, 192 * kKiB},
                             {"L1", 0, 512 * kKiB},
                             {"L0A", 512 * kKiB, 64 * kKiB},
                             {"L0B", 576 * kKiB, 64 * kKiB},
                             {"L0C", 640 * kKiB, 128 * kKiB}};

Core* running = nullptr;  // The runtime's lock is held while a kernel runs.

template <typename Clock>
void Merge(Clock& into, const Clock& from) {
  for (size_t pipe = 0; pipe < into.size(); ++pipe) into[pipe] = std::max(into[pipe], from[pipe]);
}

}  // namespace

Core::Core(Kind kind, const simulator::Memory& memory)
    : kind_(kind),
      memory_(memory),
      buffer_(kSpaces[kind == Kind::kCube ? sim_l0c : sim_unified].end()),
      history_(buffer_.size() / kBlock) {}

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
  for (int from = 0; from < kPipes; ++from) {
    for (int to = 0; to < kPipes; ++to) {
      for (int id = 0; id < 8; ++id) {
        if (!flags_[from][to][id]) continue;
        Violation("the kernel ended with event %d of %s_%s still set", id, kPipeNames[from],
                  kPipeNames[to]);
      }
    }
  }
}

// A cube core's MTE3 is not modelled.
void Core::CheckPipe(int pipe, const char* user) const {
  const bool of_cube = pipe > sim_store;
  if (pipe == sim_scalar || pipe == sim_load || of_cube == (kind_ == Kind::kCube)) return;
  Violation("%s needs pipe %s, and the kernel is for a %s core", user, kPipeNames[pipe],
            of_cube ? "vector" : "cube");
}

void Core::Flag(bool set, int from, int to, int id) {
  for (const int pipe : {from, to}) CheckPipe(pipe, "an event");
  if (id < 0 || id > 7) Violation("there is no event %d; they go from 0 to 7", id);
  std::optional<Clock>& flag = flags_[from][to][id];
  if (set && flag) {
    Violation("event %d of %s_%s is set twice with no wait between", id, kPipeNames[from],
              kPipeNames[to]);
  }
  if (!set && !flag) {
    Violation("waiting for event %d of %s_%s, which is not set, would never end", id,
              kPipeNames[from], kPipeNames[to]);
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
  CheckPipe(pipe, "a barrier");
  finished_[pipe][pipe] = issued_[pipe];
}

void Core::Issue(sim_pipe pipe, const char* name) {
  CheckPipe(pipe, name);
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

void Core::CheckRange(int space, size_t address, size_t bytes) const {
  if (address + bytes <= kSpaces[space].bytes) return;
  Violation("%s reaches byte %zu of %s of %zu", name_, address + bytes, kSpaces[space].name,
            kSpaces[space].bytes);
}

std::string Core::Describe(size_t block) const {
  const Space* space = &kSpaces[kind_ == Kind::kCube ? sim_l1 : sim_unified];
  while (block * kBlock >= space->end()) ++space;
  return absl::StrFormat("byte %zu of %s", block * kBlock - space->start, space->name);
}

char* Core::Operand(const sim_operand& tensor, size_t bytes, int alignment, sim_space space) {
  if (tensor.space != space) {
    Violation("%s has an operand in %s, and needs it in %s", name_, kSpaces[tensor.space].name,
              kSpaces[space].name);
  }
  if ((space == sim_unified) != (kind_ == Kind::kVector)) {
    Violation("%s needs %s, which this kind of core lacks", name_, kSpaces[space].name);
  }
  if (tensor.address % alignment != 0) {
    Violation("%s has an operand at %u, which is not aligned to %d", name_, tensor.address,
              alignment);
  }
  const size_t size = size_t{tensor.size} * kTypes[tensor.type].size;
  CheckRange(space, tensor.address, size);
  if (bytes > size) Violation("%s uses %zu bytes of a tensor of %zu", name_, bytes, size);
  return buffer_.data() + kSpaces[space].start + tensor.address;
}

void Core::Hazard(const char* verb, size_t block, int other, const char* other_verb) const {
  Violation("%s on pipe %s %s %s, which pipe %s may still be %s", name_, kPipeNames[pipe_], verb,
            Describe(block), kPipeNames[other], other_verb);
}

void Core::Read(size_t address, size_t bytes) {
  if (kind_ == Kind::kVector) CheckRange(sim_unified, address, bytes);
  const Clock finished = finished_[pipe_];
  const uint32_t now = issued_[pipe_];
  for (size_t block = address / kBlock; block * kBlock < address + bytes; ++block) {
    History& history = history_[block];
    if (history.written > finished[history.writer])
      Hazard("reads", block, history.writer, "writing");
    // Vector instructions may run over the unused end of a tile. What they compute there is poison.
    // So is the unused part of a fractal.
    if (history.written == 0 && pipe_ != sim_vector && pipe_ != sim_feed) {
      Violation("%s reads %s, which nothing has written", name_, Describe(block));
    }
    history.read[pipe_] = now;
  }
}

void Core::Write(size_t address, size_t bytes) {
  if (kind_ == Kind::kVector) CheckRange(sim_unified, address, bytes);
  const Clock finished = finished_[pipe_];
  const uint32_t now = issued_[pipe_];
  const int pipes = kind_ == Kind::kVector ? sim_store + 1 : kPipes;
  for (size_t block = address / kBlock; block * kBlock < address + bytes; ++block) {
    History& history = history_[block];
    const auto own = [&](int pipe, uint32_t time) { return pipe == pipe_ && time == now; };
    if (history.written > finished[history.writer] && !own(history.writer, history.written)) {
      Hazard("writes", block, history.writer, "writing");
    }
    for (int pipe = 0; pipe < pipes; ++pipe) {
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
