#include "tensor_files.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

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
#include "json_reader.h"

namespace crossfuse::cli {
namespace {

using absl::StrCat;
using Json = nlohmann::json;

constexpr absl::string_view kNpyMagic = "\x93NUMPY", kZipMagic = "PK\3\4";
// The second is the format's own limit.
constexpr size_t kMaxNpyHeaderBytes = 1 << 20, kMaxSafetensorsHeaderBytes = 100000000;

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
absl::StatusOr<absl::string_view> TakeHeader(absl::string_view& bytes, size_t width, size_t most) {
  uint64_t length = 0;
  if (bytes.size() >= width) std::memcpy(&length, bytes.data(), width);
  if (bytes.size() < width || length > bytes.size() - width) {
    return Invalid("it is not a whole .npy or safetensors file");
  }
  if (length > most) return Invalid("its header is longer than ", most, " bytes");
  const absl::string_view header = bytes.substr(width, length);
  bytes.remove_prefix(width + length);
  return header;
}

absl::string_view BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.span_bytes())};
}

absl::StatusOr<Tensor> MakeTensor(DType dtype, const Sizes& sizes, absl::string_view data,
                                  bool elements) {
  if (sizes.size() > kMaxRank) return Invalid("a tensor has more than ", kMaxRank, " dims");
  double bytes = ByteSize(dtype);
  for (const int64_t size : sizes) bytes *= static_cast<double>(size);
  if (bytes != static_cast<double>(data.size())) {
    return Invalid(Name(dtype), "[", absl::StrJoin(sizes, ", "), "] does not match its ",
                   data.size(), " bytes of data");
  }
  const Tensor layout{.dtype = dtype, .sizes = sizes, .strides = RowMajorStrides(sizes)};
  XF_RETURN_IF_ERROR(layout.CheckLayout());
  if (!elements) return layout;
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

absl::StatusOr<Tensor> DecodeNpy(absl::string_view bytes, bool elements) {
  const int version = bytes.empty() ? 1 : static_cast<uint8_t>(bytes[0]);
  if (version < 1 || version > 3) {
    return Invalid("it has version ", version, " of the .npy format, and Crossfuse reads 1 to 3");
  }
  bytes.remove_prefix(std::min<size_t>(bytes.size(), 2));
  XF_ASSIGN_OR_RETURN(const absl::string_view given,
                      TakeHeader(bytes, version == 1 ? 2 : 4, kMaxNpyHeaderBytes));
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
  XF_ASSIGN_OR_RETURN(Tensor tensor, MakeTensor(*dtype, sizes, bytes, elements));
  if (column_major) {
    std::ranges::reverse(tensor.sizes);
    std::ranges::reverse(tensor.strides);
  }
  char* const data = static_cast<char*>(tensor.data());
  for (size_t at = 0; elements && big_endian && at < bytes.size(); at += ByteSize(*dtype)) {
    std::reverse(data + at, data + at + ByteSize(*dtype));
  }
  return tensor;
}

// Makes each tensor when its entry in the header ends, so a bad entry stops the reading.
class SafetensorsReader {
 public:
  SafetensorsReader(absl::string_view data, bool elements) : data_(data), elements_(elements) {}

  absl::StatusOr<NamedTensors> Read(absl::string_view header) && {
    absl::Status status = VisitJson(
        header, [&](JsonPath path, const JsonValue& value) { return Visit(path, value); });
    if (status.ok()) status = EndEntry();
    XF_RETURN_IF_ERROR(WithContext(status, "its safetensors header is malformed"));
    return std::move(tensors_);
  }

 private:
  struct Entry {
    std::string name, type;
    std::optional<Sizes> sizes, offsets;
  };

  absl::Status Visit(JsonPath path, const JsonValue& value) {
    const bool is_object = std::holds_alternative<JsonObject>(value);
    if (path.empty()) return is_object ? absl::OkStatus() : Invalid("it is not an object");
    if (path[0] == "__metadata__") return absl::OkStatus();
    if (path.size() == 1) {
      XF_RETURN_IF_ERROR(EndEntry());
      if (!names_.insert(path[0]).second) return Invalid("it has '", path[0], "' twice");
      entry_ = Entry{path[0]};
      return is_object ? absl::OkStatus() : Invalid("'", path[0], "' is not an object");
    }
    if (path[1] == "dtype") {
      const auto* type = std::get_if<absl::string_view>(&value);
      if (!type) return Invalid("the dtype of '", path[0], "' is not a string");
      entry_->type = std::string(type->substr(0, 20));
    } else if (path[1] == "shape" || path[1] == "data_offsets") {
      std::optional<Sizes>& list = path[1] == "shape" ? entry_->sizes : entry_->offsets;
      const int64_t* number = std::get_if<int64_t>(&value);
      if (path.size() == 2 && std::holds_alternative<JsonArray>(value)) {
        list = Sizes();
      } else if (path.size() == 3 && number && *number >= 0 && list->size() < kMaxRank) {
        list->push_back(*number);
      } else {
        return Invalid("the ", path[1], " of '", path[0], "' is not a list of at most ", kMaxRank,
                       " sizes");
      }
    }
    return absl::OkStatus();
  }

  absl::Status EndEntry() {
    if (!entry_) return absl::OkStatus();
    const auto& [name, type, sizes, offsets] = *entry_;
    if (type.empty() || !sizes || !offsets || offsets->size() != 2) {
      return Invalid("'", name, "' needs a dtype, a shape and two data_offsets");
    }
    const std::optional<DType> dtype = ParseDType(absl::AsciiStrToLower(type));
    if (!dtype) return Invalid("'", name, "' is ", type, ", which Crossfuse lacks");
    const size_t begin = offsets->front(), end = offsets->back();
    if (begin > end || end > data_.size()) return Invalid("'", name, "' lies outside the file");
    if ((total_ += end - begin) > data_.size()) return Invalid("its tensors overlap");
    XF_ASSIGN_OR_RETURN(Tensor tensor,
                        MakeTensor(*dtype, *sizes, data_.substr(begin, end - begin), elements_));
    tensors_.emplace_back(name, std::move(tensor));
    return absl::OkStatus();
  }

  const absl::string_view data_;
  const bool elements_;
  std::optional<Entry> entry_;
  std::set<std::string> names_;
  size_t total_ = 0;
  NamedTensors tensors_;
};

}  // namespace

absl::StatusOr<NamedTensors> DecodeTensors(absl::string_view bytes, bool elements) {
  if (absl::StartsWith(bytes, kZipMagic)) {
    return Invalid(
        "it is a zip archive, as .npz and .pt files are; save .npy or safetensors files");
  }
  if (absl::ConsumePrefix(&bytes, kNpyMagic)) {
    XF_ASSIGN_OR_RETURN(Tensor tensor, DecodeNpy(bytes, elements));
    return NamedTensors{{"", std::move(tensor)}};
  }
  XF_ASSIGN_OR_RETURN(const absl::string_view header,
                      TakeHeader(bytes, 8, kMaxSafetensorsHeaderBytes));
  return SafetensorsReader(bytes, elements).Read(header);
}

bool StartsLikeTensors(absl::string_view start) {
  // The top half of a safetensors header's length, and its first byte.
  return absl::StartsWith(start, kNpyMagic) || absl::StartsWith(start, kZipMagic) ||
         absl::ClippedSubstr(start, 4, 5) == absl::string_view("\0\0\0\0{", 5);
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
  // Wider types go first. Every tensor is then aligned, and a reader can map the file.
  NamedTensors ordered = tensors;
  std::ranges::sort(ordered, {},
                    [](auto& x) { return std::pair(-ByteSize(x.second.dtype), x.first); });
  size_t end = 0;
  for (const auto& [name, tensor] : ordered) {
    const size_t begin = std::exchange(end, end + tensor.span_bytes());
    entries[name] = {{"dtype", absl::AsciiStrToUpper(Name(tensor.dtype))},
                     {"shape", std::vector<int64_t>(tensor.sizes.begin(), tensor.sizes.end())},
                     {"data_offsets", {begin, end}}};
  }
  std::string header = entries.dump(-1, ' ', false, Json::error_handler_t::replace);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  std::string file = StrCat(LengthField(header.size(), 8), header);
  file.reserve(file.size() + end);
  for (const auto& [name, tensor] : ordered) absl::StrAppend(&file, BytesOf(tensor));
  return file;
}

}  // namespace crossfuse::cli
