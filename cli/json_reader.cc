#include "json_reader.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cli {
namespace {

using Json = nlohmann::json;
using Visit = absl::FunctionRef<absl::Status(JsonPath, const JsonValue&)>;

constexpr size_t kMaxDepth = 64;

class Visitor final : public Json::json_sax_t {
 public:
  explicit Visitor(Visit visit) : visit_(visit) {}
  const absl::Status& status() const { return status_; }

  bool null() override { return Value({}); }
  bool boolean(bool value) override { return Value(value); }
  bool number_integer(int64_t value) override { return Value(value); }
  bool number_unsigned(uint64_t value) override {
    return std::in_range<int64_t>(value) ? Value(static_cast<int64_t>(value)) : Value({});
  }
  bool number_float(double value, const std::string&) override {
    const bool whole = std::abs(value) <= 0x1p53 && value == std::trunc(value);
    return whole ? Value(static_cast<int64_t>(value)) : Value({});
  }
  bool string(std::string& value) override { return Value(absl::string_view(value)); }
  bool binary(Json::binary_t&) override { return Value({}); }
  bool start_object(size_t) override { return Value(JsonObject()) && Enter(); }
  bool start_array(size_t) override { return Value(JsonArray()) && Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }
  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    // The message quotes the last token, however long.
    status_ = Invalid(absl::string_view(error.what()).substr(0, 300));
    return false;
  }

 private:
  bool Value(const JsonValue& value) {
    status_ = visit_(path_, value);
    return status_.ok();
  }
  bool Enter() {
    path_.emplace_back();
    if (path_.size() > kMaxDepth) status_ = Invalid("it is nested more than ", kMaxDepth, " deep");
    return status_.ok();
  }
  bool Leave() {
    path_.pop_back();
    return true;
  }

  Visit visit_;
  std::vector<std::string> path_;
  absl::Status status_;
};

}  // namespace

absl::Status VisitJson(absl::string_view text, Visit visit) {
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return Invalid("the text is in UTF-16; save it as UTF-8");
  }
  Visitor visitor(visit);
  Json::sax_parse(text.begin(), text.end(), &visitor);
  return visitor.status();
}

}  // namespace crossfuse::cli
