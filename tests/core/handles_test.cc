// A device whose memory has no addresses, and what offloading copies to it.
#include <map>
#include <mutex>

#include "core/graphs.h"

namespace crossfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The CPU plugin, but its buffers are known only by the numbers 1, 2, 3 and so on.
class Numbered {
 public:
  static inline std::vector<int32_t> alignments;  // What the last kernel was selected for.
  static inline std::vector<std::pair<xf_copy_kind, int64_t>> copies;

  static Device* Open(bool declares) {
    static int count = 0;
    static auto* const plugins = new std::vector<Plugin*>;
    cpu_ = &FindPlugin("cpu").value()->table();
    declares_ = declares;
    xf_plugin table = *cpu_;
    table.name = (new std::string(absl::StrCat("numbered", count++)))->c_str();
    table.query = Query;
    table.alloc = Alloc;
    table.free = [](xf_device* device, void* base) { cpu_->free(device, buffers_.at(base)); };
    table.copy = Copy;
    table.select = Select;
    table.load = Load;
    table.launch = Launch;
    table.extension = nullptr;
    return plugins->emplace_back(new Plugin(table, ""))->Devices().value()[0];
  }

 private:
  static Kernel KernelOf(xf_bytes bytes) {
    return Deserialize({static_cast<const char*>(bytes.data), bytes.size}).value();
  }
  static xf_pointer Resolve(xf_pointer p) {
    return {p.base ? buffers_.at(p.base) : nullptr, p.offset};
  }

  static xf_code Query(xf_device* device, const char* text, const xf_sink* value,
                       const xf_sink* error) {
    const absl::string_view key = text;
    if (key == XF_QUERY_HOST_MEMORY) return XF_NOT_FOUND;
    if (key != XF_QUERY_HANDLES || !declares_) return cpu_->query(device, text, value, error);
    value->write(value->context, "1", 1);
    return XF_OK;
  }
  static xf_code Alloc(xf_device* device, int64_t size, void** base, const xf_sink* error) {
    *base = reinterpret_cast<void*>(buffers_.size() + 1);
    return cpu_->alloc(device, size, &buffers_[*base], error);
  }
  static xf_code Copy(xf_device* device, xf_copy_kind kind, xf_pointer to, xf_pointer from,
                      int64_t size, xf_stream stream, const xf_sink* error) {
    copies.emplace_back(kind, size);
    return cpu_->copy(device, kind, kind == XF_COPY_TO_HOST ? to : Resolve(to),
                      kind == XF_COPY_TO_DEVICE ? from : Resolve(from), size, stream, error);
  }
  static xf_code Select(const xf_select_args* args, const xf_sink* variant, const xf_sink* error) {
    alignments.assign(args->alignments, args->alignments + KernelOf(args->kernel).buffers.size());
    return cpu_->select(args, variant, error);
  }
  static xf_code Load(xf_device* device, const xf_load_args* args, xf_executable** executable,
                      const xf_sink* error) {
    static std::mutex mutex;
    const xf_code code = cpu_->load(device, args, executable, error);
    const std::lock_guard lock(mutex);
    buffer_counts_[*executable] = KernelOf(args->kernel).buffers.size();
    return code;
  }
  static xf_code Launch(xf_device* device, xf_executable* executable, const xf_launch_args* args,
                        const xf_sink* error) {
    std::vector<xf_pointer> buffers(args->buffers, args->buffers + buffer_counts_.at(executable));
    for (xf_pointer& buffer : buffers) buffer = Resolve(buffer);
    xf_launch_args own = *args;
    own.buffers = buffers.data();
    own.workspace = Resolve(args->workspace);
    return cpu_->launch(device, executable, &own, error);
  }

  static inline const xf_plugin* cpu_ = nullptr;
  static inline bool declares_ = false;
  // It is never destroyed, like the devices whose pools still hold these buffers at the exit.
  static inline std::map<void*, void*>& buffers_ = *new std::map<void*, void*>;
  static inline std::map<xf_executable*, size_t> buffer_counts_;
};

constexpr absl::string_view kAccumulate =
    "total = input f32[100]\nx = input f32[100]\nupdate total = add(total, x)";

// Its parameter is whether the device says that it has handles, and the memory is lent.
class Handles : public testing::TestWithParam<bool> {
 protected:
  Tensor OnDevice(int64_t elements, int seed) {
    const Tensor values = Filled(DType::kF32, {elements}, {}, seed);
    if (!GetParam()) return values.CopyTo(device).value();
    Tensor lent = {DType::kF32, {elements}, {1}, nullptr, 0, device};
    device->plugin().table().alloc(device->handle(), 4 * elements, &lent.base, nullptr);
    EXPECT_EQ(device->Copy(XF_COPY_TO_DEVICE, {lent.base}, {values.base}, 4 * elements),
              absl::OkStatus());
    return lent;
  }
  static Tensor Part(Tensor whole, int64_t first) {
    whole.sizes = {100};
    whole.offset = 4 * first;
    return whole;
  }
  void ExpectAccumulates(const Tensor& total, const Tensor& x) {
    const std::vector<Tensor> want = {total.CopyTo(nullptr).value(), x.CopyTo(nullptr).value()};
    ASSERT_EQ(RunReference(program->graph(), {want}).status(), absl::OkStatus());
    ASSERT_EQ(program->Run({{total, x}}).status(), absl::OkStatus());
    EXPECT_EQ(Values(total.CopyTo(nullptr).value()), Values(want[0]));
  }

  Device* device = Numbered::Open(GetParam());
  std::unique_ptr<Program> program = Program::Create(Parse(kAccumulate), device).value();
};

TEST_P(Handles, OfNeighbouringNumbersShareNoMemory) {
  ExpectAccumulates(OnDevice(100, 1), OnDevice(100, 2));
  EXPECT_THAT(Numbered::alignments, ElementsAre(64, 64));
}

TEST_P(Handles, AreAlignedAsTheirOffsetsAre) {
  ExpectAccumulates(Part(OnDevice(104, 1), 4), Part(OnDevice(101, 2), 1));
  EXPECT_THAT(Numbered::alignments, testing::UnorderedElementsAre(16, 4));
}

TEST_P(Handles, OverlapWithinOneBuffer) {
  const Tensor whole = OnDevice(200, 1);
  ExpectAccumulates(Part(whole, 0), Part(whole, 100));
  EXPECT_THAT(program->Run({{Part(whole, 0), Part(whole, 99)}}).status().ToString(),
              HasSubstr("input 0 is updated, and shares memory with input 1"));
}

INSTANTIATE_TEST_SUITE_P(Lent, Handles, testing::Bool());

// It takes every input to be frozen.
class KeepingHost : public Host {
 public:
  std::optional<Tensor> FindCopy(int input) override {
    return kept.contains(input) ? std::optional(kept[input]) : std::nullopt;
  }
  void OfferCopy(int input, const Tensor& copy) override { kept[input] = copy; }
  void OnCopy(const CopyInfo& copy) override {
    heard.emplace_back(copy.to_device ? XF_COPY_TO_DEVICE : XF_COPY_TO_HOST, copy.bytes);
  }

  std::map<int, Tensor> kept;
  std::vector<std::pair<xf_copy_kind, int64_t>> heard;
};

TEST(Offloading, LeavesOnTheDeviceWhatTheHostKeepsAndNoRunUpdates) {
  const auto program = Program::Create(Parse(R"(
      w = input f32[8, 8]
      state = input f32[2, 8]
      h = min(matmul(matmul(state, w), w), 99)
      update state = h
      output reduce(sum, h, [1]))"),
                                       Numbered::Open(true), {.offload = true})
                           .value();
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  KeepingHost host;
  const auto copies = [&] {
    Numbered::copies = host.heard = {};
    ExpectSameAsReference(*program, inputs, &host);
    EXPECT_EQ(host.heard, Numbered::copies);
    return host.heard;
  };
  const std::pair<xf_copy_kind, int64_t> weight = {XF_COPY_TO_DEVICE, 256},
                                         state = {XF_COPY_TO_DEVICE, 64},
                                         sums = {XF_COPY_TO_HOST, 8},
                                         updated = {XF_COPY_TO_HOST, 64};
  EXPECT_THAT(copies(), testing::UnorderedElementsAre(weight, state, sums, updated));
  EXPECT_THAT(copies(), ElementsAre(state, sums, updated));
  host.kept[0].sizes = {4, 16};
  EXPECT_THAT(copies(), testing::UnorderedElementsAre(weight, state, sums, updated));
}

}  // namespace
}  // namespace crossfuse::test
