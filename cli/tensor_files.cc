#include "tensor_files.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/graph.h"

namespace crossfuse::cli {
namespace {

using absl::StrCat;
using Json = nlohmann::json;

constexpr absl::string_view kNpyMagic = "\x93NUMPY";

absl::string_view NpyName(DType dtype) {
  constexpr absl::string_view kNames[] = {"b1", "i1", "u1", "i2", "i4",
                                          "i8", "f2", "V2", "f4", "f8"};
  return kNames[std::ranges::find(kAllDTypes, dtype) - kAllDTypes];
}

// Both forms are little-endian, as every supported host is.
std::string LengthField(uint64_t length, size_t width) {
  return {reinterpret_cast<const char*>(&length), width};
}

// Splits off a header that follows its own length.
absl::StatusOr<absl::string_view> TakeHeader(absl::string_view& bytes, size_t width) {
  uint64_t length = 0;
  if (bytes.size() >= width) std::memcpy(&length, bytes.data(), width);
  if (bytes.size() < width || length > bytes.size() - width) {
    return Invalid("it is not a whole .npy or safetensors file");
  }
  const absl::string_view header = bytes.substr(width, length);
  bytes.remove_prefix(width + length);
  return header;
}

absl::string_view BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.span_bytes())};
}

absl::StatusOr<Tensor> MakeTensor(DType dtype, const Sizes& sizes, absl::string_view data) {
  if (sizes.size() > kMaxRank) return Invalid("a tensor has more than ", kMaxRank, " dims");
  double bytes = ByteSize(dtype);
  for (const int64_t size : sizes) bytes *= static_cast<double>(size);
  if (bytes != static_cast<double>(data.size())) {
    return Invalid(Name(dtype), "[", absl::StrJoin(sizes, ", "), "] does not match its ",
                   data.size(), " bytes of data");
  }
  XF_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Empty(dtype, sizes));
  std::ranges::copy(data, static_cast<char*>(tensor.data()));
  return tensor;
}

// The text between `open` and `close` that follows a key of the header's dictionary.
absl::string_view Field(absl::string_view header, absl::string_view key, char open, char close) {
  const size_t at = header.find(StrCat("'", key, "'"));
  const size_t begin = at == header.npos ? at : header.find(open, at + key.size() + 2);
  if (begin == header.npos) return "?";
  header.remove_prefix(begin + 1);
  return absl::StripAsciiWhitespace(header.substr(0, header.find(close)));
}

absl::StatusOr<Tensor> DecodeNpy(absl::string_view bytes) {
  const bool first_version = absl::StartsWith(bytes, "\x01");
  bytes.remove_prefix(std::min<size_t>(bytes.size(), 2));
  XF_ASSIGN_OR_RETURN(const absl::string_view header, TakeHeader(bytes, first_version ? 2 : 4));
  const absl::string_view type = Field(header, "descr", '\'', '\'');
  const auto dtype = std::ranges::find_if(kAllDTypes, [&](DType d) {
    return type == StrCat("<", NpyName(d)) || type == StrCat("|", NpyName(d));
  });
  if (dtype == std::end(kAllDTypes)) {
    return Invalid("Crossfuse has no type for NumPy's '", absl::CHexEscape(type.substr(0, 20)),
                   "'");
  }
  Sizes sizes;
  for (const absl::string_view size :
       absl::StrSplit(Field(header, "shape", '(', ')'), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &sizes.emplace_back())) return Invalid("its shape is malformed");
  }
  const bool column_major = absl::StartsWith(Field(header, "fortran_order", ':', ','), "True");
  if (column_major) std::ranges::reverse(sizes);
  XF_ASSIGN_OR_RETURN(Tensor tensor, MakeTensor(*dtype, sizes, bytes));
  if (column_major) {
    std::ranges::reverse(tensor.sizes);
    std::ranges::reverse(tensor.strides);
  }
  return tensor;
}

absl::StatusOr<NamedTensors> DecodeSafetensors(absl::string_view bytes) {
  XF_ASSIGN_OR_RETURN(const absl::string_view header, TakeHeader(bytes, 8));
  NamedTensors tensors;
  try {
    const Json entries = Json::parse(header.begin(), header.end());
    for (const auto& [name, entry] : entries.items()) {
      if (name == "__metadata__") continue;
      const auto type = entry.at("dtype").get<std::string>();
      const std::optional<DType> dtype = ParseDType(absl::AsciiStrToLower(type));
      if (!dtype) return Invalid("'", name, "' is ", type, ", which Crossfuse lacks");
      const auto sizes = entry.at("shape").get<std::vector<int64_t>>();
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
      if (begin > end || end > bytes.size()) return Invalid("'", name, "' lies outside the file");
      XF_ASSIGN_OR_RETURN(Tensor tensor, MakeTensor(*dtype, {sizes.begin(), sizes.end()},
                                                    bytes.substr(begin, end - begin)));
      tensors.emplace_back(name, std::move(tensor));
    }
  } catch (const Json::exception& error) {
    return Invalid("its safetensors header is malformed: ", error.what());
  }
  return tensors;
}

}  // namespace

absl::StatusOr<NamedTensors> DecodeTensors(absl::string_view bytes) {
  if (!absl::ConsumePrefix(&bytes, kNpyMagic)) return DecodeSafetensors(bytes);
  XF_ASSIGN_OR_RETURN(Tensor tensor, DecodeNpy(bytes));
  return NamedTensors{{"", std::move(tensor)}};
}

std::string EncodeNpy(const Tensor& tensor) {
  std::string header =
      StrCat("{'descr': '", ByteSize(tensor.dtype) == 1 ? "|" : "<", NpyName(tensor.dtype),
             "', 'fortran_order': False, 'shape': (", absl::StrJoin(tensor.sizes, ", "),
             tensor.rank() == 1 ? "," : "", ")}");
  // With the ten bytes before it and a newline, the header ends on a multiple of 64.
  header.append(63 - (header.size() + 10) % 64, ' ') += '\n';
  return StrCat(kNpyMagic, LengthField(1, 2), LengthField(header.size(), 2), header,
                BytesOf(tensor));
}

std::string EncodeSafetensors(const NamedTensors& tensors) {
  Json entries = Json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t begin = data.size();
    absl::StrAppend(&data, BytesOf(tensor));
    entries[name] = {{"dtype", absl::AsciiStrToUpper(Name(tensor.dtype))},
                     {"shape", std::vector<int64_t>(tensor.sizes.begin(), tensor.sizes.end())},
                     {"data_offsets", {begin, data.size()}}};
  }
  std::string header = entries.dump(-1, ' ', false, Json::error_handler_t::replace);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  return StrCat(LengthField(header.size(), 8), header, data);
}

}  // namespace crossfuse::cli
