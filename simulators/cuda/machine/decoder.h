// Translates a kernel's syntax to instructions with their handlers and registers resolved. A PTX
// instruction may become several: modifiers such as .ftz and .sat are steps of their own, which
// keeps the number of handlers small. Calls are inlined.

#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "crossfuse/simulator/half.h"
#include "machine/kernel.h"

namespace crossfuse::cudasim {

using simulator::Bfloat;
using simulator::Half;

// The addresses of a module's global and constant variables.
using GlobalAddresses = std::map<std::string_view, uint64_t>;

Kernel DecodeKernel(std::string_view ptx, const Syntax& syntax, const Function& function,
                    const GlobalAddresses& globals);

// What the families of instructions, in ops_*.cc, see of the statement being decoded.
class Decoder {
 public:
  Decoder(std::string_view ptx, const Syntax& syntax, const Function& function,
          const GlobalAddresses& globals);
  Kernel Finish() &&;

  // Refuses the statement. So does leaving a modifier untaken, or emitting a null handler.
  [[noreturn]] void Refuse(const char* why = "unknown instruction") const;

  std::string_view opcode() const { return opcode_; }
  bool Take(std::string_view modifier);
  // Takes the first of these that is present, and returns its index or -1.
  int TakeOneOf(std::initializer_list<std::string_view> modifiers);
  // The same, but returns what the table gives for it, such as a handler.
  template <typename T>
  T TakeMatch(std::initializer_list<std::pair<std::string_view, T>> table, T otherwise = {}) {
    for (const auto& [modifier, meaning] : table) {
      if (Take(modifier)) return meaning;
    }
    return otherwise;
  }
  void IgnoreAll(std::initializer_list<std::string_view> modifiers);
  Type TakeType();
  std::optional<Type> PeekType() const;
  Space TakeSpace();

  size_t operand_count() const { return statement_->operands.size(); }
  const Operand& operand(size_t index) const;

  Register In(const Operand& operand, Type type);
  Register Out(const Operand& operand, Type type);
  Register In(size_t index, Type type) { return In(operand(index), type); }
  Register Out(size_t index, Type type) { return Out(operand(index), type); }
  // A source whose subnormals become zeros if `flush`, as .ftz asks.
  Register FlushedIn(size_t index, Type type, bool flush);
  Register Constant(uint64_t bits, Type type);
  Register Temporary();  // Holds any type, until the end of the statement.
  // Says that other lanes may run in the middle of this statement, so that it cannot share its
  // temporaries with other statements.
  void MayBeInterrupted() { interruptible_ = true; }

  // The result is valid until the next one is emitted.
  Instruction& Emit(Handler handler, std::initializer_list<Register> operands);
  Instruction& EmitFlow(Flow flow, std::initializer_list<Register> operands = {});
  // Emits into a new temporary, and returns it.
  Register Compute(Handler handler, std::initializer_list<Register> sources);
  // Emits the usual form: a destination and then the sources, which have these types.
  void EmitSimple(Handler handler, Type result, std::initializer_list<Type> sources);
  void EmitMove(Register to, Register from, Type type);

  // An instruction with its space, address and offset set, for the caller to complete and emit.
  Instruction Access(const Operand& address, Space space);
  Instruction& Emit(Instruction instruction);
  // Says that the kernel may write this many bytes at a time to a space.
  void NoteStore(Space space, uint32_t bytes);
  // The register of a kernel parameter that `address` names directly and that is in bounds.
  std::optional<Register> ParameterRegister(const Operand& address, uint64_t offset, Type type);

 private:
  struct Symbol {
    Space space;
    Type type;
    uint64_t address;  // Or the Register.
  };
  struct Label {
    int index;
    const Statement* statement;
  };
  struct Scope {
    std::unordered_map<std::string_view, Symbol> symbols;
    std::unordered_map<std::string_view, Type> families;
    std::unordered_map<std::string_view, Label> labels;
    uint32_t local_top;
  };
  struct Call {
    const Function* function;
    int return_label;
  };

  Register NewRegister(Type type);
  Register NamedRegister(size_t depth, std::string_view name, Type type);
  Register UniformRegister(uint64_t value, Type type, bool is_parameter);
  Symbol Place(const Variable& variable);
  void PlaceSharedVariables(const Function& kernel);
  const Function* FindFunction(std::string_view name) const;
  const Symbol* FindSymbol(std::string_view name);
  const Label& FindLabel(std::string_view name) const;
  std::optional<Register> FindSpecial(std::string_view name);
  int NewLabel();

  void DecodeBody(const Function& function, Scope parameters);
  void OpenScope(const std::vector<Statement>& body, size_t start);
  void DecodeInstruction(const Statement& statement);
  bool DecodeControl();
  void DecodeCall();

  const Syntax& syntax_;
  Kernel kernel_;
  std::vector<Scope> scopes_;
  std::vector<Call> calls_;
  std::vector<int> label_positions_;
  std::map<const Variable*, Symbol> shared_variables_;
  // All inlined copies of a function share registers, as no thread is in two of them at once.
  std::map<std::tuple<const Function*, size_t, std::string_view, int>, Register> named_registers_;
  std::map<std::tuple<uint64_t, int, int, bool>, Register> uniforms_;
  std::map<std::string_view, Register> specials_;
  std::vector<Register> temporaries_;
  uint32_t local_top_ = 0;

  // The statement being decoded.
  const Statement* statement_ = nullptr;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  Register guard_ = kTrue;
  Mask guard_flip_ = 0;
  size_t temporaries_used_ = 0;
  bool interruptible_ = false;
  bool statement_started_ = false;
  std::vector<Instruction> epilogue_;
};

// Each returns false, having taken nothing, if the statement is not of its family.
bool DecodeInteger(Decoder& d);
bool DecodeFloat(Decoder& d);
bool DecodeConvert(Decoder& d);
bool DecodeMemory(Decoder& d);
bool DecodeSync(Decoder& d);
bool DecodeMatrix(Decoder& d);

// Steps that several families use.
// Takes .rn, .rz, .rm or .rp, and returns the host's mode for it. The default is FE_TONEAREST.
int TakeRounding(Decoder& d);
// Makes the instruction, already emitted, round in this direction.
void SetRounding(Instruction& instruction, int rounding);
Handler FlushSubnormal(Type type);
Handler Saturate(Type type);
// The handler for a comparison of floats, whose modifier it takes.
Handler TakeFloatComparison(Decoder& d, Type type);
// The low or high half of a register of 16-bit floats, as a float.
Register WidenHalf(Decoder& d, Register halves, Type type, bool high);
// Rounds one float or double into the statement's destination, or two into a pair with the first
// on top. It takes .sat and .relu, and clamps infinities if `finite`. Returns the destination.
Register EmitNarrowing(Decoder& d, Type to, Type from, std::array<Register, 2> values, int rounding,
                       bool finite);

}  // namespace crossfuse::cudasim
