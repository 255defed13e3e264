// The syntax tree of a PTX module. Its strings point into the text that was parsed.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace crossfuse::cudasim {

enum class Space : uint8_t { kRegister, kGeneric, kGlobal, kConst, kShared, kLocal, kParam };

struct Type {
  enum Kind : uint8_t { kPredicate, kBits, kUnsigned, kSigned, kFloat, kHalf, kBfloat };

  Kind kind = kBits;
  uint8_t bits = 32;  // A pair of halves has 32.

  int bytes() const { return bits / 8; }
  bool is_integer() const { return kind == kBits || kind == kUnsigned || kind == kSigned; }
  bool is_half() const { return kind == kHalf || kind == kBfloat; }
  bool operator==(const Type&) const = default;
};

inline constexpr Type kPred{Type::kPredicate, 1}, kB32{Type::kBits, 32}, kB64{Type::kBits, 64},
    kF32{Type::kFloat, 32}, kF64{Type::kFloat, 64};

struct Operand {
  enum Kind : uint8_t {
    kName,     // name, !name or name+value
    kInteger,  // value
    kFloat32,  // value holds the bits
    kFloat64,
    kAddress,  // [name+value] or [value]
    kVector,   // {parts...}
    kList,     // (parts...)
    kPair,     // part|part
  };

  Kind kind = kName;
  bool negated = false;
  std::string_view name;
  uint64_t value = 0;
  std::vector<Operand> parts;

  bool is_literal() const { return kind == kInteger || kind == kFloat32 || kind == kFloat64; }
};

struct Variable {
  Space space = Space::kRegister;
  Type type;
  std::string_view name;
  uint64_t bytes = 0;  // Zero for an array of unstated size.
  uint32_t alignment = 1;
  bool is_family = false;  // name<N> declares name0, name1 and so on.
  bool is_extern = false;
  std::vector<Operand> initializer;
};

struct Statement {
  enum Kind : uint8_t { kInstruction, kLabel, kDeclaration, kOpenScope, kCloseScope };

  Kind kind = kInstruction;
  int line = 0;
  std::string_view name;  // A label, or an opcode with its modifiers.
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  Variable variable;
};

using Extent = std::array<uint32_t, 3>;

inline uint64_t Volume(const Extent& e) { return uint64_t{e[0]} * e[1] * e[2]; }

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::optional<Extent> max_threads;
  std::optional<Extent> required_threads;
  std::optional<Extent> required_cluster;
  std::vector<Statement> body;  // Starts and ends with its scope.
};

struct Syntax {
  std::string_view version;  // Such as "9.0".
  std::string_view target;   // Such as "sm_90a".
  std::vector<Variable> variables;
  std::vector<Function> functions;  // Those that have a body.
};

std::optional<Type> ParseType(std::string_view name);
std::optional<Space> ParseSpace(std::string_view name);
Syntax ParsePtx(std::string_view text);

// The bits of a literal when it is used as `type`.
uint64_t LiteralBits(const Operand& literal, Type type);

}  // namespace crossfuse::cudasim
