#include "simt/code.h"

#include <algorithm>
#include <utility>

#include "simt/section_facts.h"

namespace crossfuse::simt {

std::string Both(const std::string& a, const std::string& b) {
  if (a.empty() || a == b) return b;
  // Without a short circuit, so that the compiler makes a predicate and not a branch.
  return b.empty() ? a : absl::StrCat("(", a, " & ", b, ")");
}

std::string Choose(const std::string& condition, const std::string& yes, const std::string& no) {
  return condition.empty() ? yes : absl::StrCat("(", condition, " ? ", yes, " : ", no, ")");
}

void Code::Append(const std::string& line) {
  text_.append(2 * (scopes_.size() + 1), ' ');
  absl::StrAppend(&text_, line, "\n");
}

void Code::When(const std::string& condition, const std::string& statement) {
  Append(condition.empty() ? statement : absl::StrCat("if (", condition, ") ", statement));
}

void Code::Open(const std::string& header) {
  Append(header.empty() ? "{" : header + " {");
  scopes_.emplace_back();
}

void Code::OpenIf(const std::string& condition) {
  Open(condition.empty() ? "" : absl::StrCat("if (", condition, ")"));
}

void Code::OpenLoop(const std::string& header) {
  Append("XF_NO_UNROLL");
  Open(header);
  scopes_.back().loop = true;
}

void Code::Close() {
  scopes_.pop_back();
  Append("}");
}

bool Code::in_loop() const { return std::ranges::any_of(scopes_, &Scope::loop); }

std::string Code::NewName() { return absl::StrCat("t", names_++); }

std::string Code::Intern(absl::string_view type, const std::string& expression) {
  const std::string key = absl::StrCat(type, " ", expression);
  if (const Lanes* known = Find(key)) return known->front();
  return Remember(key, {Read(type, expression)}).front();
}

std::string Code::Read(absl::string_view type, const std::string& expression) {
  std::string name = NewName();
  Line(type, " const ", name, " = ", expression, ";");
  return name;
}

std::string Code::Variable(absl::string_view type, const std::string& initial) {
  std::string name = NewName();
  Line(type, " ", name, " = ", initial, ";");
  return name;
}

const Lanes* Code::Find(const std::string& key) const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (auto found = scope->table.find(key); found != scope->table.end()) return &found->second;
  }
  return nullptr;
}

const Lanes& Code::Remember(const std::string& key, Lanes lanes) {
  return scopes_.back().table[key] = std::move(lanes);
}

std::string Code::Shared(absl::string_view type, int64_t offset, int64_t bytes) {
  shared_bytes_ = std::max(shared_bytes_, offset + bytes);
  return absl::StrCat("((XF_SHARED ", type, "*)(scratch + ", offset, "))");
}

std::string Resources::Value(const Expr& value, bool wide) {
  if (!value.is_constant()) return Parameter({.wide = wide, .value = value});
  if (wide) return absl::StrCat("(u64)", static_cast<uint64_t>(value.constant()), "u");
  return absl::StrCat(static_cast<uint32_t>(value.constant()), "u");
}

std::string Resources::Parameter(const Uniform& uniform) {
  const auto number = std::ranges::find(uniforms_, uniform) - uniforms_.begin();
  if (number == uniforms_.size()) uniforms_.push_back(uniform);
  return absl::StrCat("p", number);
}

std::string Resources::Allocate(absl::string_view type, int element_bytes, const Expr& count) {
  const std::string offset = Value(workspace_bytes_, /*wide=*/true);
  workspace_bytes_ = workspace_bytes_ + CeilDiv(count * element_bytes, 64) * 64;
  return absl::StrCat("((XF_GLOBAL ", type, "*)(workspace + ", offset, "))");
}

}  // namespace crossfuse::simt
