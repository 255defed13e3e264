// The tuner's races, for contestants that are Python functions.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "absl/cleanup/cleanup.h"
#include "bindings.h"
#include "crossfuse/internal/race.h"

namespace crossfuse::python {
namespace {

using namespace nb::literals;

// The winner's position and everybody's seconds. Each is called once first, so that it can compile.
std::pair<size_t, std::vector<double>> RaceFunctions(Device& device, uintptr_t stream,
                                                     const std::vector<nb::object>& functions) {
  const absl::Cleanup restore = [before = std::exchange(is_racing, true)] { is_racing = before; };
  std::exception_ptr exception;
  std::vector<Contestant> contestants;
  for (const nb::object& function : functions) {
    function(0);
    contestants.push_back({[&](int turn) {
      try {
        function(turn);
        return absl::OkStatus();
      } catch (const std::exception&) {
        exception = std::current_exception();
        return absl::AbortedError("a contestant raised an exception");
      }
    }});
  }
  const absl::StatusOr<size_t> winner =
      Race(device, reinterpret_cast<xf_stream>(stream), absl::MakeSpan(contestants));
  if (exception) std::rethrow_exception(exception);
  std::vector<double> seconds;
  for (const Contestant& contestant : contestants) seconds.push_back(contestant.seconds);
  return {ValueOrRaise(winner), seconds};
}

}  // namespace

void BindRaces(nb::module_& m) {
  m.def("race", &RaceFunctions, "device"_a, "stream"_a, "contestants"_a);
  m.def("cold_copies", &ColdCopies, "device"_a, "own_bytes"_a, "run_bytes"_a);
  m.def("is_capturing", [](Device& device, uintptr_t stream) {
    return ValueOrRaise(device.IsCapturing(reinterpret_cast<xf_stream>(stream)));
  });
  nb::class_<StoredChoice>(m, "StoredChoice")
      .def("__init__",
           [](StoredChoice* choice, const Device& device, const std::string& question) {
             new (choice) StoredChoice(ValueOrRaise(StoredChoice::For(device, question)));
           })
      .def("recall", &StoredChoice::Recall)
      .def("remember", &StoredChoice::Remember);
}

}  // namespace crossfuse::python
