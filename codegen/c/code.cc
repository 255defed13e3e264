#include "c/code.h"

#include <algorithm>
#include <utility>

namespace crossfuse::c {

using Kind = Statement::Kind;

Value Code::NewName(Type type, std::string name, bool is_variable) {
  return Name(type, name.empty() ? 't' + std::to_string(names_++) : std::move(name), is_variable);
}

Value Code::Let(const Value& value, std::string name) {
  Named* known = nullptr;
  if (value->pure && name.empty()) {
    if (value->kind == Value::Kind::kName || value->kind == Value::Kind::kConstant) return value;
    known = &named_[value];
    if (IsOpen(known->scope)) return known->name;
  }
  Value named = NewName(value.type(), std::move(name), /*is_variable=*/false);
  Append({Kind::kDeclare, {named, value}});
  if (known != nullptr) *known = {named, scope()};
  return named;
}

Value Code::LetIf(const Value& condition, const Value& value, const Value& otherwise) {
  if (condition.is_true()) return Let(value);
  const Value variable = Variable(Cast(value.type(), otherwise));
  Assign(variable, value, condition);
  return Name(variable.type(), variable->name);  // Nothing can assign to it again.
}

Value Code::Variable(const Value& initial, std::string name) {
  Value variable = NewName(initial.type(), std::move(name), /*is_variable=*/true);
  Append({Kind::kDeclare, {variable, initial}});
  return variable;
}

void Code::AppendIf(const Value& condition, Statement&& statement) {
  if (condition.is_true()) return Append(std::move(statement));
  Append({Kind::kIf, {condition}});
  open_.back().block.back().body.push_back(std::move(statement));
}

void Code::Assign(const Value& target, const Value& value, const Value& condition) {
  AppendIf(condition, {Kind::kAssign, {target, value}});
}

void Code::Do(const Value& call, const Value& condition) {
  AppendIf(condition, {Kind::kCall, {call}});
}

void Code::Break(const Value& condition) { AppendIf(condition, {Kind::kBreak}); }

void Code::Nest(Statement statement, Body body) {
  const bool is_loop = statement.kind != Kind::kIf;
  open_.push_back({++scopes_});
  loops_ += is_loop;
  body();
  loops_ -= is_loop;
  statement.body = std::move(open_.back().block);
  open_.pop_back();
  Append(std::move(statement));
}

void Code::If(const Value& condition, Body body) { Nest({Kind::kIf, {condition}}, body); }

void Code::For(const Value& begin, const Value& end, const Value& step,
               absl::FunctionRef<void(const Value&)> body, std::string name) {
  const Value counter = NewName(begin.type(), std::move(name), /*is_variable=*/false);
  Nest({Kind::kFor, {counter, begin, end, step}}, [&] { body(counter); });
}

void Code::While(const Value& condition, Body body) { Nest({Kind::kWhile, {condition}}, body); }

bool Code::IsOpen(int scope) const {
  return std::ranges::find(open_, scope, &Scope::number) != open_.end();
}

}  // namespace crossfuse::c
