// Builds a residual sum and an RMS norm as one graph, runs it at two sizes, and checks the results.
//
// Usage: rms_norm_example [DEVICE]
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

#include "crossfuse/device.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/graph.h"
#include "crossfuse/ops.h"
#include "crossfuse/program.h"
#include "crossfuse/tensor.h"

namespace {

namespace xf = crossfuse;

constexpr int64_t kWidth = 768;
constexpr double kEpsilon = 1e-5;

xf::Graph BuildGraph() {
  xf::Graph g;
  const xf::Expr rows = g.Symbol("rows");
  const xf::Value x = g.Input(xf::DType::kF32, {rows, kWidth}, "x");
  const xf::Value residual = g.Input(xf::DType::kF32, {rows, kWidth}, "residual");
  const xf::Value weight = g.Input(xf::DType::kF32, {kWidth}, "weight");
  const xf::Value epsilon = g.Scalar(xf::DType::kF32, "epsilon");

  const xf::Value hidden = xf::ops::Add(g, x, residual);
  g.Output(xf::ops::RmsNorm(g, hidden, {1}, weight, epsilon).result);
  return g;
}

// A row-major view of memory that the caller keeps alive.
xf::Tensor View(std::vector<float>& elements, const xf::Sizes& sizes) {
  return {.dtype = xf::DType::kF32,
          .sizes = sizes,
          .strides = xf::RowMajorStrides(sizes),
          .base = elements.data()};
}

std::vector<float> Wave(int64_t count, double step) {
  std::vector<float> elements(count);
  for (int64_t i = 0; i < count; ++i) {
    elements[i] = static_cast<float>(std::sin(step * static_cast<double>(i)));
  }
  return elements;
}

class LaunchPrinter : public xf::Host {
 public:
  void OnLaunch(const xf::LaunchInfo& launch) override {
    std::cout << launch.name << " on " << launch.device->id() << " reads " << launch.bytes_read
              << " bytes and writes " << launch.bytes_written << "\n";
  }
};

absl::Status RunAndCheck(const xf::Program& program, int64_t rows) {
  std::vector<float> x = Wave(rows * kWidth, 0.37), residual = Wave(rows * kWidth, 1.3);
  std::vector<float> weight = Wave(kWidth, 0.05);
  const xf::Tensor inputs[] = {View(x, {rows, kWidth}), View(residual, {rows, kWidth}),
                               View(weight, {kWidth})};
  const xf::Literal scalars[] = {xf::Literal::FromDouble(xf::DType::kF32, kEpsilon)};
  LaunchPrinter host;
  XF_ASSIGN_OR_RETURN(const std::vector<xf::Tensor> outputs,
                      program.Run({.inputs = inputs, .scalars = scalars}, &host));

  const auto* result = static_cast<const float*>(outputs[0].data());
  for (int64_t first = 0; first < rows * kWidth; first += kWidth) {
    double squares = 0;
    for (int64_t i = first; i < first + kWidth; ++i) squares += std::pow(x[i] + residual[i], 2);
    const double scale = 1 / std::sqrt(squares / kWidth + kEpsilon);
    for (int64_t i = first; i < first + kWidth; ++i) {
      const double expected = (x[i] + residual[i]) * scale * weight[i - first];
      if (!(std::abs(result[i] - expected) <= 1e-5)) {
        return absl::InternalError(
            absl::StrCat("element ", i, " is ", result[i], ", not ", expected));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Run(const char* device_id) {
  XF_ASSIGN_OR_RETURN(xf::Device* const device, xf::FindDevice(device_id));
  // The tensors are in host memory, so a device with memory of its own needs them copied.
  const xf::CompileOptions options{.offload = !device->host_memory()};
  XF_ASSIGN_OR_RETURN(const auto program, xf::Program::Create(BuildGraph(), device, options));
  for (const int64_t rows : {3, 40}) XF_RETURN_IF_ERROR(RunAndCheck(*program, rows));
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "cpu:0");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
