#include "runtime/capabilities.h"

#include "absl/strings/numbers.h"
#include "runtime/abi_call.h"

namespace crossfuse {

Capabilities AskCapabilities(const xf_plugin& plugin, xf_device* device,
                             const std::string& target) {
  const auto ask = [&](xf_device* of, const std::string& key) -> std::optional<int64_t> {
    if (!of && plugin.kernel_version < 2) return std::nullopt;
    std::string value;
    const StringSink sink(value);
    int64_t number = 0;
    const bool known = CallAbi(plugin.name, plugin.query, of, key.c_str(), &sink).ok();
    return known && absl::SimpleAtoi(value, &number) ? std::optional(number) : std::nullopt;
  };
  const auto rows = [&](absl::string_view of) {
    return ask(device, absl::StrCat(XF_QUERY_CONTRACTION_ROWS, of));
  };
  Capabilities can{.kernel_version = plugin.kernel_version};
  can.host_memory = ask(device, XF_QUERY_HOST_MEMORY) == 1;
  can.max_arguments = static_cast<int>(std::min<int64_t>(
      ask(device, XF_QUERY_MAX_ARGUMENTS).value_or(can.max_arguments), INT32_MAX));
  for (DType dtype : {DType::kI8, DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    if (const std::optional<int64_t> most = rows(Name(dtype))) can.contraction_rows[dtype] = *most;
  }
  can.dequantized_rows = rows("dequantized").value_or(0);
  can.scores_rows = rows("scores").value_or(0);
  can.contraction_pads = ask(nullptr, XF_QUERY_CONTRACTION_PADS).value_or(0) != 0;
  can.contraction_pairs = !target.empty() && ask(nullptr, XF_QUERY_CONTRACTION_PAIRS + target) == 1;
  can.contraction_stages = ask(nullptr, XF_QUERY_CONTRACTION_STAGES) != 0;
  can.contraction_norm_rows = ask(nullptr, XF_QUERY_CONTRACTION_NORM_ROWS).value_or(0);
  can.contraction_panel = ask(nullptr, XF_QUERY_CONTRACTION_PANEL).value_or(0);
  return can;
}

}  // namespace crossfuse
