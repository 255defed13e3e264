// A switch over the alternatives of a std::variant, with one lambda for each.
#pragma once

#include <utility>
#include <variant>

namespace crossfuse {

template <typename Variant, typename... Cases>
decltype(auto) Match(Variant&& variant, Cases... cases) {
  struct Overloads : Cases... {
    using Cases::operator()...;
  };
  return std::visit(Overloads{std::move(cases)...}, std::forward<Variant>(variant));
}

}  // namespace crossfuse
