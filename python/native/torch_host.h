// PyTorch as the surroundings of one run: its memory, its stream and its operators.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/program.h"
#include "operator.h"
#include "recipe.h"
#include "torch_tensors.h"

namespace crossfuse::python {

class RunTracer;

enum class Route : uint8_t { kPython, kUntried, kDirect };

// What one of a graph's calls runs.
struct ExternalCall {
  nb::object function;
  std::vector<Recipe> arguments;  // The positional ones, then one for each keyword.
  nb::object keywords;            // A tuple of names, or null.
  std::vector<int> results;       // The positions that Result nodes name.
  std::optional<int> keep;        // The slot for what the function returns.
  std::vector<int> reads;         // The slots that its arguments refer to.
  nb::object fallback;            // What a profile shows for it, or None.
  bool may_alias = true;          // What it returns may be a view of an operand.
  // The same call through the stable interface. It is taken once `attempt(function, ...)` has
  // answered, beside the result, that there was no warning.
  std::optional<Operator> op;
  nb::object attempt;
  mutable Route route = Route::kPython;
};

using Slots = absl::InlinedVector<nb::object, 16>;

// Where a frozen tensor's copy on a device stays from one run to the next.
struct KeptCopy {
  std::optional<Tensor> tensor;
};

class TorchHost final : public Host {
 public:
  // `stream` is None, or returns the current stream's handle. A stream that cannot be lent is
  // waited for by that function, which then returns None. It is called again after each of
  // PyTorch's ops, since some ports queue those on a thread of their own until the stream is asked
  // for. `readers` counts the references to each slot, which is emptied after the last.
  TorchHost(const TorchTensors& torch, absl::Span<const ExternalCall> calls, nb::handle stream,
            Slots& slots, absl::Span<const int> readers, absl::Span<Tensor> inputs, bool recording,
            bool keeps_arenas)
      : torch_(torch),
        calls_(calls),
        slots_(slots),
        readers_(readers.begin(), readers.end()),
        inputs_(inputs),
        recording_(recording),
        keeps_arenas_(keeps_arenas),
        current_stream_(stream) {
    if (stream.is_none()) return;
    if (const nb::object handle = stream(); handle.is_none()) {
      waited_ = true;
    } else {
      stream_ = reinterpret_cast<xf_stream>(nb::cast<uintptr_t>(handle));
    }
  }

  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override;
  absl::StatusOr<Tensor> AllocateArena(int64_t bytes, Device* device) override;
  absl::StatusOr<Tensor> View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                              int64_t offset) override;
  absl::Status Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t> symbols, absl::Span<Tensor> results) override;
  std::optional<xf_stream> Stream() override { return stream_; }
  void Release(int input) override;
  bool IsUnshared(int input) override;
  std::optional<Tensor> FindCopy(int input) override;
  void OfferCopy(int input, const Tensor& copy) override;
  void OnLaunch(const LaunchInfo& launch) override;
  void OnCopy(const CopyInfo& copy) override;
  Tracer* tracer() override;
  void BeginBlocking() override;
  void EndBlocking() override;

  // Empty, or a KeptCopy or None for each input.
  void UseKeptCopies(absl::Span<const nb::object> kept) { kept_ = kept; }
  void UseTracer(RunTracer* tracer) { tracer_ = tracer; }
  // Makes the calls from `first` on, which are not the graph's, with its outputs for operands.
  void Finish(size_t first, absl::Span<const Tensor> outputs, absl::Span<const int64_t> symbols);
  Surroundings& surroundings() { return surroundings_; }
  // Whether the run has launched or called anything, or let go of an input.
  bool started() const { return started_; }

  // Throws the exception that made a step fail, as PyTorch raised it, or else one for the status.
  [[noreturn]] void Rethrow(const absl::Status& status) const;
  // These are empty unless the host is recording.
  const std::vector<LaunchInfo>& launches() const { return launches_; }
  const std::vector<nb::object>& fallbacks() const { return fallbacks_; }
  const std::vector<CopyInfo>& copies() const { return copies_; }

 private:
  // Keeps exceptions out of the core.
  template <typename Function>
  auto Guarded(Function function) -> decltype(function());
  Tensor Hold(Tensor tensor);
  KeptCopy* KeptFor(int input) const;
  void Run(const ExternalCall& call, absl::Span<const Tensor> operands,
           absl::Span<const int64_t> symbols, absl::Span<Tensor> results);
  bool RunDirectly(const ExternalCall& call, const Ingredients& from, absl::Span<Tensor> results);
  void RunInPython(const ExternalCall& call, const Ingredients& from, absl::Span<Tensor> results,
                   bool trial);

  const TorchTensors& torch_;
  absl::Span<const ExternalCall> calls_;
  Slots& slots_;
  absl::InlinedVector<int, 16> readers_;  // Those still to come.
  absl::Span<Tensor> inputs_;
  absl::Span<const nb::object> kept_;
  RunTracer* tracer_ = nullptr;
  bool recording_, keeps_arenas_;
  Surroundings surroundings_;
  bool started_ = false;
  nb::handle current_stream_;
  std::optional<xf_stream> stream_;
  bool waited_ = false;
  // If `waited_`, PyTorch's allocator does not know of our kernels, so memory stays out of its
  // hands until they have ended.
  std::vector<std::shared_ptr<void>> held_;
  int blocking_depth_ = 0;
  std::optional<Unlocked> unlocked_;
  std::exception_ptr exception_;
  std::vector<LaunchInfo> launches_;
  std::vector<nb::object> fallbacks_;
  std::vector<CopyInfo> copies_;
};

}  // namespace crossfuse::python
