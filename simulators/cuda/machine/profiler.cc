#include "machine/profiler.h"

#include <algorithm>
#include <utility>

namespace crossfuse::cudasim {
namespace {

// A block's share of the L1 cache, in sectors.
constexpr uint64_t kReuseWindow = 32 * 1024 / kSectorBytes;

constexpr int kBanks = 32, kBankBytes = 4;

// The different values of address / unit among some lanes, in order.
class Distinct {
 public:
  Distinct(const Access& access, Mask lanes, uint64_t unit) {
    ForEachLane(lanes, [&](int lane) { values_[size_++] = access.address[lane] / unit; });
    std::sort(values_, values_ + size_);
    size_ = std::unique(values_, values_ + size_) - values_;
  }
  size_t size() const { return size_; }
  const uint64_t* begin() const { return values_; }
  const uint64_t* end() const { return values_ + size_; }

 private:
  uint64_t values_[kLanes];
  size_t size_ = 0;
};

}  // namespace

void Profiler::StartBlock(const Block& block) {
  const Launch& launch = *block.launch;
  const size_t warps = launch.warps_per_block();
  ++counters_.counted_blocks;
  if (recent_.size() <= block.resident) {
    recent_.resize(block.resident + 1);
    batches_.resize(recent_.size() * warps,
                    {.needs = std::vector<uint32_t>(launch.kernel->register_file_bytes / 4)});
  }
  recent_[block.resident] = {};
  for (size_t i = 0; i < warps; ++i) batches_[block.resident * warps + i].warp_has_loaded = {};
}

void Profiler::End(Batch& batch) {
  batch.bytes[1] += std::exchange(batch.prefetched, {}).size() * kSectorBytes;
  for (int large = 0; large < 2; ++large) {
    if (batch.bytes[large] == 0) continue;
    in_flight_[large].bytes += std::exchange(batch.bytes[large], 0);
    in_flight_[large].batches += 1;
    in_flight_[large].warps += !std::exchange(batch.warp_has_loaded[large], true);
  }
  ++batch.number;
  batch.used = false;
}

void Profiler::Step(const Warp& warp, const Instruction& instruction) {
  counters_.instructions += instruction.starts_statement;
  Batch& batch = batches_[warp.resident];
  const auto pending = [&](Register reg) {
    return reg >= kFirstFreeRegister && batch.needs[reg / 4] == batch.number;
  };
  const auto& operands = instruction.operands;
  const bool from_sources = std::any_of(operands.begin() + 1, operands.end(), pending);
  const bool guarded = pending(instruction.guard);
  if (instruction.flow != Flow::kNext) {
    if (batch.used || from_sources || guarded || instruction.flow == Flow::kExit) End(batch);
  } else if (instruction.role == Role::kLoad) {
    if (guarded || pending(operands[0])) End(batch);
    for (size_t i = 1; i < operands.size(); ++i) batch.needs[operands[i] / 4] = 0;
  } else if (instruction.role == Role::kCompute || instruction.role == Role::kMove) {
    batch.needs[operands[0] / 4] = from_sources || guarded ? batch.number : 0;
    batch.used |= from_sources && instruction.role == Role::kCompute;
  } else {
    batch.used |= from_sources || guarded || pending(operands[0]);
  }
}

void Profiler::CountGlobal(const Access& access, Mask lanes, const Allocation& allocation) {
  if (allocation.kind != Allocation::kDevice) return;
  const Distinct sectors(access, lanes, kSectorBytes);
  const uint64_t bytes = Distinct(access, lanes, 1).size() * access.bytes;
  const bool efficient = access.bytes >= 16 || (sectors.size() - 1) * kSectorBytes < bytes;
  for (const bool writes : {false, true}) {
    if (access.kind == (writes ? AccessKind::kRead : AccessKind::kWrite)) continue;
    Counters::Global& counters = writes ? counters_.written : counters_.read;
    counters.requests += 1;
    counters.sectors += sectors.size();
    counters.efficient_sectors += efficient ? sectors.size() : 0;
    counters.bytes_by_width[std::bit_width(access.bytes) - 1] += bytes;
    Recent& recent = recent_[access.warp.block->resident][writes];
    const uint64_t before = recent.moved;
    for (const uint64_t sector : sectors) {
      const auto [entry, is_new] = recent.sectors.try_emplace(sector, 0);
      recent.moved += is_new || recent.moved - entry->second > kReuseWindow;
      entry->second = recent.moved;
    }
    sectors_moved_[&allocation][writes] += recent.moved - before;
    if (writes || access.kind == AccessKind::kAtomic) continue;

    // What hits in L1 is never in flight.
    Batch& batch = batches_[access.warp.resident];
    batch.bytes[allocation.size > cached_bytes_] += (recent.moved - before) * kSectorBytes;
    for (const uint64_t sector : sectors) batch.prefetched.erase(sector);
    if (access.instruction.role != Role::kLoad) continue;
    for (const Register reg : std::span(access.instruction.operands).subspan(1)) {
      batch.needs[reg / 4] = batch.number;
    }
  }
}

void Profiler::CountPrefetch(const Warp& warp, uint64_t address) {
  const Allocation* const allocation = warp.launch().memory->Find(address);
  if (allocation == nullptr || allocation->size <= cached_bytes_) return;
  batches_[warp.resident].prefetched.insert(address / kSectorBytes);
}

void Profiler::AwaitAsyncCopies(const Warp& warp) {
  Batch& batch = batches_[warp.resident];
  uint64_t under_way = 0;
  for (const AsyncCopy& copy : warp.async_copies) under_way += copy.size;
  uint64_t& bytes = batch.bytes[batch.bytes[1] != 0];
  if (bytes != 0) bytes = std::max(bytes, under_way);
  End(batch);
}

// The banks serve 128 bytes at a time, so wider accesses take the lanes in groups.
void Profiler::CountShared(const Access& access, Mask lanes) {
  counters_.shared_requests += 1;
  const uint32_t unit = std::max<uint32_t>(access.bytes, kBankBytes);
  const int group = kBanks * kBankBytes / unit;
  for (int first = 0; first < kLanes; first += group) {
    int depth[kBanks] = {}, deepest = 1;
    const Mask members = lanes & (kAllLanes >> (kLanes - group) << first);
    for (const uint64_t word : Distinct(access, members, unit)) {
      deepest = std::max(deepest, ++depth[word % group]);
    }
    counters_.bank_conflicts += deepest - 1;
  }
}

Counters Profiler::Total(uint64_t grid_blocks) const {
  Counters total = counters_;
  const double scale = static_cast<double>(grid_blocks) / counters_.counted_blocks;
  for (double* count : {&total.instructions, &total.tensor_core_products, &total.shared_requests,
                        &total.bank_conflicts}) {
    *count *= scale;
  }
  for (const bool writes : {false, true}) {
    Counters::Global& global = writes ? total.written : total.read;
    for (double* count : {&global.requests, &global.sectors, &global.efficient_sectors}) {
      *count *= scale;
    }
    for (double& bytes : global.bytes_by_width) bytes *= scale;
    for (const auto& [allocation, sectors] : sectors_moved_) {
      const double bytes = scale * sectors[writes] * kSectorBytes;
      const uint64_t size = allocation->size;
      global.traffic_bytes += size > cached_bytes_ ? bytes : std::min<double>(bytes, size);
    }
  }
  if (const InFlight& loads = in_flight_[in_flight_[1].batches != 0]; loads.batches != 0) {
    total.bytes_in_flight_per_block =
        static_cast<double>(loads.bytes) / loads.batches * loads.warps / counters_.counted_blocks;
  }
  return total;
}

}  // namespace crossfuse::cudasim
