// Running graph text in tests, on the CPU plugin and on the reference interpreter.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <vector>

#include "crossfuse/internal/reference_parts.h"
#include "crossfuse/program.h"
#include "crossfuse/reference.h"
#include "crossfuse/text.h"

namespace crossfuse::test {

inline Graph Parse(absl::string_view body) {
  return ParseGraph(absl::StrCat("crossfuse 1\n", body)).value();
}

// Holds the integers 1 to 4, on which most arithmetic is exact and any index is small.
inline Tensor Filled(DType dtype, const Sizes& sizes, const Sizes& strides = {}, int seed = 0) {
  Tensor tensor = Tensor::Empty(dtype, sizes, strides).value();
  std::minstd_rand random(seed + 1);
  for (int64_t i = 0; i < tensor.span_bytes() / ByteSize(dtype); ++i) {
    const int64_t value = dtype == DType::kBool ? random() % 2 : random() % 4 + 1;
    reference::StoreBits(tensor.data(), ByteSize(dtype), i, reference::FromInt(dtype, value));
  }
  return tensor;
}

inline std::vector<Tensor> InputsOf(const Graph& graph, const std::vector<int64_t>& symbols = {}) {
  std::vector<Tensor> inputs;
  for (Value input : graph.inputs()) {
    Sizes sizes;
    for (const Expr& size : graph.shape(input)) sizes.push_back(Evaluate(size, symbols));
    inputs.push_back(Filled(graph.dtype(input), sizes, {}, input.id));
  }
  return inputs;
}

inline std::vector<double> Values(const Tensor& tensor) {
  const Tensor dense = reference::RowMajor(tensor).value();
  std::vector<double> values;
  for (int64_t i = 0; i < dense.numel(); ++i) {
    const uint64_t bits = reference::LoadBits(dense.data(), ByteSize(dense.dtype), i);
    values.push_back(IsFloat(dense.dtype)
                         ? reference::ToDouble(dense.dtype, bits)
                         : static_cast<double>(reference::ToInt(dense.dtype, bits)));
  }
  return values;
}

inline std::unique_ptr<Program> OnCpu(Graph graph) {
  return Program::Create(std::move(graph), FindDevice("cpu:0").value()).value();
}

// Compares the outputs, and the inputs after the call.
inline void ExpectSameAsReference(const Program& program, const std::vector<Tensor>& inputs,
                                  Host* host = nullptr) {
  std::vector<Tensor> copies;
  for (const Tensor& input : inputs) copies.push_back(input.CopyTo(nullptr).value());
  std::vector<Tensor> want = RunReference(program.graph(), {copies}, host).value();
  absl::StatusOr<std::vector<Tensor>> got = program.Run({inputs}, host);
  ASSERT_TRUE(got.ok()) << got.status();
  want.insert(want.end(), copies.begin(), copies.end());
  got->insert(got->end(), inputs.begin(), inputs.end());
  ASSERT_EQ(got->size(), want.size());
  for (size_t i = 0; i < want.size(); ++i) {
    ASSERT_EQ((*got)[i].sizes, want[i].sizes) << "tensor " << i;
    const std::vector<double> a = Values((*got)[i]), b = Values(want[i]);
    for (size_t at = 0; at < a.size(); ++at) {
      if (a[at] == b[at] || (std::isnan(a[at]) && std::isnan(b[at]))) continue;
      ASSERT_NEAR(a[at], b[at], 2e-5 * (1 + std::abs(b[at])))
          << "tensor " << i << ", element " << at;
    }
  }
}

}  // namespace crossfuse::test
