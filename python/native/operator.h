// One call of an ATen operator through PyTorch's stable C interface, with no Python object for its
// operands or its results.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "recipe.h"
#include "stable_api.h"

namespace crossfuse::python {

class Operator {
 public:
  // A result: a tensor, or else an integer.
  struct Result {
    Handle tensor;
    int64_t integer = 0;
  };
  using Results = absl::InlinedVector<Result, 4>;

  // `arguments` has a type and a pattern, as for a Recipe, for each argument of the schema. A type
  // is a letter, perhaps after ? for an optional and [ for a list: T for a tensor, i, f, b and s
  // for an integer, a float, a bool and a string, and d, l, m and D for a dtype, a layout, a memory
  // format and a device. `results` has T or i for each. Gives nothing if the interface cannot
  // carry one of these.
  static std::optional<Operator> Make(std::string name, std::string overload, nb::list arguments,
                                      std::string results);

  // Whether this run's objects are all of the types that the schema has, and of no subclass.
  bool Accepts(const Ingredients& from) const;
  // `wanted` has the layouts that the graph expects. False if the operator failed: the interface
  // does not tell with which exception.
  bool Run(const Ingredients& from, absl::Span<const Tensor> wanted, Results& results) const;

 private:
  struct Argument {
    enum class Kind : uint8_t {
      kConstant,
      kSize,
      kString,
      kTensor,
      kTensorInSlot,
      kIntegerInSlot,
      kOptional,
      kList
    };

    Kind kind = Kind::kConstant;
    Boxed bits = 0;  // A constant's, or an index.
    Expr size;
    std::string text;
    std::vector<Argument> items;
  };

  static std::optional<Argument> Parse(absl::string_view type, nb::handle pattern);
  static std::optional<Boxed> ParseConstant(char type, nb::handle value);
  static bool Accepts(const Argument& argument, const Ingredients& from);
  static Boxed Box(const Argument& argument, const Ingredients& from);
  bool RunAddmm(const Ingredients& from, absl::Span<const Tensor> wanted, Results& results) const;

  std::string name_, overload_, results_;
  std::vector<Argument> arguments_;
  bool is_addmm_ = false;
};

}  // namespace crossfuse::python
