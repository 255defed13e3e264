#include "tensor_files.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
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

// What follows a key of the header's dictionary, which is a Python literal.
absl::string_view ValueOf(absl::string_view header, absl::string_view key) {
  const size_t at = header.find(StrCat("'", key, "'"));
  if (at == header.npos) return "";
  absl::string_view rest = absl::StripLeadingAsciiWhitespace(header.substr(at + key.size() + 2));
  return absl::ConsumePrefix(&rest, ":") ? absl::StripLeadingAsciiWhitespace(rest) : "";
}

std::optional<absl::string_view> Inside(absl::string_view text, char open, char close) {
  const size_t end = text.find(close, 1);
  if (text.empty() || text[0] != open || end == text.npos) return std::nullopt;
  return text.substr(1, end - 1);
}

absl::StatusOr<Sizes> ReadNpyShape(absl::string_view header) {
  const std::optional<absl::string_view> list = Inside(ValueOf(header, "shape"), '(', ')');
  Sizes sizes;
  for (absl::string_view size : absl::StrSplit(list.value_or("?"), ',', absl::SkipWhitespace())) {
    size = absl::StripSuffix(absl::StripAsciiWhitespace(size), "L");  // As Python 2 wrote them.
    if (!absl::SimpleAtoi(size, &sizes.emplace_back())) return Invalid("its shape is malformed");
  }
  return sizes;
}

absl::StatusOr<Tensor> DecodeNpy(absl::string_view bytes) {
  const int version = bytes.empty() ? 1 : static_cast<uint8_t>(bytes[0]);
  if (version < 1 || version > 3) {
    return Invalid("it has version ", version, " of the .npy format, and Crossfuse reads 1 to 3");
  }
  bytes.remove_prefix(std::min<size_t>(bytes.size(), 2));
  XF_ASSIGN_OR_RETURN(const absl::string_view given, TakeHeader(bytes, version == 1 ? 2 : 4));
  const std::string header = absl::StrReplaceAll(given, {{"\"", "'"}});

  const std::optional<absl::string_view> type = Inside(ValueOf(header, "descr"), '\'', '\'');
  if (!type) return Invalid("its elements are not plain numbers");
  absl::string_view name = *type;
  const bool big_endian = absl::StartsWith(name, ">");
  if (name.find_first_of("<>=|") == 0) name.remove_prefix(1);
  const DType* dtype = std::ranges::find(kAllDTypes, name, NpyName);
  if (dtype == std::end(kAllDTypes)) {
    return Invalid("Crossfuse has no type for NumPy's '", absl::CHexEscape(type->substr(0, 20)),
                   "'");
  }
  XF_ASSIGN_OR_RETURN(Sizes sizes, ReadNpyShape(header));
  const absl::string_view order = ValueOf(header, "fortran_order");
  const bool column_major = absl::StartsWith(order, "True");
  if (!column_major && !order.empty() && !absl::StartsWith(order, "False")) {
    return Invalid("its fortran_order is neither True nor False");
  }

  if (column_major) std::ranges::reverse(sizes);
  XF_ASSIGN_OR_RETURN(Tensor tensor, MakeTensor(*dtype, sizes, bytes));
  if (column_major) {
    std::ranges::reverse(tensor.sizes);
    std::ranges::reverse(tensor.strides);
  }
  char* const data = static_cast<char*>(tensor.data());
  for (size_t at = 0; big_endian && at < bytes.size(); at += ByteSize(*dtype)) {
    std::reverse(data + at, data + at + ByteSize(*dtype));
  }
  return tensor;
}

absl::StatusOr<NamedTensors> DecodeSafetensors(absl::string_view bytes) {
  XF_ASSIGN_OR_RETURN(const absl::string_view header, TakeHeader(bytes, 8));
  NamedTensors tensors;
  uint64_t total = 0;
  try {
    const Json entries = Json::parse(header.begin(), header.end());
    if (!entries.is_object()) return Invalid("its safetensors header is not an object");
    for (const auto& [name, entry] : entries.items()) {
      if (name == "__metadata__") continue;
      const auto type = entry.at("dtype").get<std::string>();
      const std::optional<DType> dtype = ParseDType(absl::AsciiStrToLower(type));
      if (!dtype) return Invalid("'", name, "' is ", type, ", which Crossfuse lacks");
      const auto sizes = entry.at("shape").get<std::vector<int64_t>>();
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
      if (begin > end || end > bytes.size()) return Invalid("'", name, "' lies outside the file");
      if ((total += end - begin) > bytes.size()) return Invalid("its tensors overlap");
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
  if (absl::StartsWith(bytes, "PK\3\4")) {
    return Invalid(
        "it is a zip archive, as .npz and .pt files are; save .npy or safetensors files");
  }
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
