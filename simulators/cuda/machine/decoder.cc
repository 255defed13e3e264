#include "machine/decoder.h"

#include <algorithm>
#include <set>
#include <string>

#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

uint32_t AlignUp(uint32_t value, uint32_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

void MovePredicate(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask value = warp.predicate(instruction.operands[1]) ^ instruction.immediate;
  WritePredicate(warp.predicate(instruction.operands[0]), value, lanes);
}

}  // namespace

std::string QuoteLine(std::string_view ptx, int line) {
  for (int i = 1; i < line; ++i) ptx.remove_prefix(ptx.find('\n') + 1);
  ptx = ptx.substr(0, ptx.find('\n'));
  std::string text(ptx.substr(std::min(ptx.find_first_not_of(" \t"), ptx.size())));
  std::replace(text.begin(), text.end(), '\t', ' ');
  return StrFormat("PTX line %d: %s", line, text);
}

Kernel DecodeKernel(std::string_view ptx, const Syntax& syntax, const Function& function,
                    const GlobalAddresses& globals) {
  return Decoder(ptx, syntax, function, globals).Finish();
}

Decoder::Decoder(std::string_view ptx, const Syntax& syntax, const Function& function,
                 const GlobalAddresses& globals)
    : syntax_(syntax) {
  kernel_.name = function.name;
  kernel_.ptx = ptx;
  PlaceSharedVariables(function);
  Scope& module = scopes_.emplace_back();
  for (const Variable& v : syntax.variables) {
    if (globals.contains(v.name)) module.symbols[v.name] = {v.space, v.type, globals.at(v.name)};
    if (shared_variables_.contains(&v)) module.symbols[v.name] = shared_variables_[&v];
  }
  Scope parameters;
  for (const Variable& v : function.parameters) {
    const uint32_t offset = AlignUp(kernel_.parameter_bytes, v.alignment);
    kernel_.parameters.push_back({offset, static_cast<uint32_t>(v.bytes)});
    kernel_.parameter_bytes = offset + v.bytes;
    parameters.symbols[v.name] = {Space::kParam, v.type, offset};
  }
  DecodeBody(function, std::move(parameters));
}

Kernel Decoder::Finish() && {
  kernel_.code.push_back({.flow = Flow::kExit});
  for (Instruction& instruction : kernel_.code) {
    if (instruction.flow == Flow::kBranch) {
      instruction.immediate = label_positions_[instruction.immediate];
    }
  }
  return std::move(kernel_);
}

// Dynamic shared memory follows every static variable that the kernel can reach, so those are
// laid out before any code is decoded.
void Decoder::PlaceSharedVariables(const Function& kernel) {
  std::vector<const Variable*> variables;
  std::vector<const Function*> functions = {&kernel};
  std::set<std::string_view> names;
  for (size_t i = 0; i < functions.size(); ++i) {
    for (const Statement& statement : functions[i]->body) {
      if (statement.variable.space == Space::kShared) variables.push_back(&statement.variable);
      for (const Operand& operand : statement.operands) {
        if (operand.name.starts_with('%') || !names.insert(operand.name).second) continue;
        if (const Function* callee = FindFunction(operand.name)) functions.push_back(callee);
      }
    }
  }
  for (const Variable& v : syntax_.variables) {
    if (v.space == Space::kShared && names.contains(v.name)) variables.push_back(&v);
  }
  uint32_t top = 0, dynamic_alignment = 1;
  for (const Variable* v : variables) {
    if (v->is_extern) {
      dynamic_alignment = std::max(dynamic_alignment, v->alignment);
      continue;
    }
    top = AlignUp(top, v->alignment);
    shared_variables_[v] = {Space::kShared, v->type, kSharedBase + top};
    top += v->bytes;
  }
  kernel_.static_shared_bytes = AlignUp(top, dynamic_alignment);
  for (const Variable* v : variables) {
    if (!v->is_extern) continue;
    shared_variables_[v] = {Space::kShared, v->type, kSharedBase + kernel_.static_shared_bytes};
  }
}

void Decoder::Refuse(const char* why) const {
  Fail(CUDA_ERROR_INVALID_PTX, "%s in kernel %s, %s", why, kernel_.name,
       QuoteLine(kernel_.ptx, statement_->line));
}

bool Decoder::Take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::TakeOneOf(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (Take(modifier)) return static_cast<int>(&modifier - modifiers.begin());
  }
  return -1;
}

void Decoder::IgnoreAll(std::initializer_list<std::string_view> modifiers) {
  for (std::string_view modifier : modifiers) Take(modifier);
}

std::optional<Type> Decoder::PeekType() const {
  for (std::string_view modifier : modifiers_) {
    if (const auto type = ParseType(modifier)) return type;
  }
  return std::nullopt;
}

Type Decoder::TakeType() {
  for (std::string_view modifier : modifiers_) {
    if (const auto type = ParseType(modifier); type && Take(modifier)) return *type;
  }
  Refuse();
}

Space Decoder::TakeSpace() {
  for (std::string_view modifier : modifiers_) {
    if (const auto space = ParseSpace(modifier); space && Take(modifier)) return *space;
  }
  return Space::kGeneric;
}

const Operand& Decoder::operand(size_t index) const {
  if (index >= operand_count()) Refuse("too few operands");
  return statement_->operands[index];
}

Register Decoder::NewRegister(Type type) {
  const uint32_t size = type == kPred ? sizeof(Mask) : kLanes * (type.bits == 64 ? 8 : 4);
  const Register reg = AlignUp(kernel_.register_file_bytes, std::min(size, 64u));
  kernel_.register_file_bytes = reg + size;
  return reg;
}

Register Decoder::NamedRegister(size_t depth, std::string_view name, Type type) {
  const auto [entry, added] =
      named_registers_.try_emplace({calls_.back().function, depth, name, type.bits});
  if (added) entry->second = NewRegister(type);
  return entry->second;
}

Register Decoder::UniformRegister(uint64_t value, Type type, bool is_parameter) {
  const auto [entry, added] = uniforms_.try_emplace({value, type.kind, type.bits, is_parameter});
  if (added) {
    entry->second = NewRegister(type);
    kernel_.uniforms.push_back({entry->second, type, value, is_parameter});
  }
  return entry->second;
}

Register Decoder::Constant(uint64_t bits, Type type) {
  if (type == kPred) return bits != 0 ? kTrue : kFalse;
  return UniformRegister(bits, type.bits == 64 ? kB64 : kB32, false);
}

Register Decoder::Temporary() {
  if (interruptible_) return NewRegister(kB64);
  if (temporaries_used_ == temporaries_.size()) temporaries_.push_back(NewRegister(kB64));
  return temporaries_[temporaries_used_++];
}

Decoder::Symbol Decoder::Place(const Variable& v) {
  if (v.space == Space::kShared) return shared_variables_.at(&v);
  if (v.space == Space::kRegister) {
    return {v.space, v.type, NamedRegister(scopes_.size(), v.name, v.type)};
  }
  if (v.space != Space::kLocal && v.space != Space::kParam) Refuse("unknown declaration");
  // The arguments of calls live on the stack, beside local arrays.
  const uint32_t address = AlignUp(local_top_, v.alignment);
  local_top_ = address + v.bytes;
  kernel_.local_bytes = std::max(kernel_.local_bytes, local_top_);
  return {Space::kLocal, v.type, address};
}

const Function* Decoder::FindFunction(std::string_view name) const {
  for (const Function& function : syntax_.functions) {
    if (function.name == name) return &function;
  }
  return nullptr;
}

const Decoder::Symbol* Decoder::FindSymbol(std::string_view name) {
  const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto s = scope->symbols.find(name); s != scope->symbols.end()) return &s->second;
    if (const auto f = scope->families.find(family); f != scope->families.end() && family != name) {
      // The members of a family get registers on first use, since many are never used.
      const Register member = NamedRegister(scopes_.rend() - scope, name, f->second);
      return &(scope->symbols[name] = {Space::kRegister, f->second, member});
    }
  }
  return nullptr;
}

const Decoder::Label& Decoder::FindLabel(std::string_view name) const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto l = scope->labels.find(name); l != scope->labels.end()) return l->second;
  }
  Refuse("unknown label");
}

std::optional<Register> Decoder::FindSpecial(std::string_view name) {
  if (name == "WARP_SZ") return Constant(kLanes, kB32);
  if (specials_.contains(name)) return specials_[name];
  const size_t dot = name.find('.');
  const int axis = dot == std::string_view::npos ? 0 : name.back() - 'x';
  const SpecialRegister::Fill fill = FindSpecialRegister(name.substr(0, dot));
  if (fill == nullptr || axis < 0 || axis > 2) return std::nullopt;
  const Register reg = NewRegister(kB32);
  kernel_.special_registers.push_back({reg, fill, axis});
  return specials_[name] = reg;
}

Register Decoder::In(const Operand& operand, Type type) {
  if (operand.is_literal()) return Constant(LiteralBits(operand, type), type);
  if (operand.kind != Operand::kName) Refuse("unknown form of operand");
  const Symbol* symbol = FindSymbol(operand.name);
  if (symbol == nullptr) {
    const std::optional<Register> special = FindSpecial(operand.name);
    if (!special || type.bits == 64) Refuse("unknown operand");
    return *special;
  }
  if (symbol->space != Space::kRegister) return Constant(symbol->address + operand.value, type);
  const Register reg = symbol->address;
  if ((symbol->type == kPred) != (type == kPred) || (type.bits == 64 && symbol->type.bits != 64)) {
    Refuse("an operand of the wrong type");
  }
  if (operand.negated) {
    const Register negation = Temporary();
    Emit(MovePredicate, {negation, reg}).immediate = kAllLanes;
    return negation;
  }
  if (symbol->type.bits == 64 && type.bits != 64) {
    return Compute(Lanewise([](uint64_t a) -> uint32_t { return a; }), {reg});
  }
  return reg;
}

Register Decoder::FlushedIn(size_t index, Type type, bool flush) {
  return flush ? Compute(FlushSubnormal(type), {In(index, type)}) : In(index, type);
}

Register Decoder::Out(const Operand& operand, Type type) {
  if (operand.name == "_") return Temporary();
  const Symbol* symbol = operand.kind == Operand::kName ? FindSymbol(operand.name) : nullptr;
  if (symbol == nullptr || symbol->space != Space::kRegister ||
      (symbol->type == kPred) != (type == kPred) || (type.bits == 64 && symbol->type.bits != 64)) {
    Refuse("unknown form of destination");
  }
  const Register reg = symbol->address;
  if (symbol->type.bits == 64 && type.bits != 64) {
    const Register narrow = Temporary();
    epilogue_.push_back({.handler = type.kind == Type::kSigned
                                        ? Lanewise([](int32_t a) -> int64_t { return a; })
                                        : Lanewise([](uint32_t a) -> uint64_t { return a; }),
                         .operands = {reg, narrow}});
    return narrow;
  }
  if (reg == guard_) {
    // The statement's later steps still need the guard's old value.
    const Register copy = Temporary();
    Instruction& move = Emit(MovePredicate, {copy, guard_});
    move.guard = kTrue;
    move.guard_flip = 0;
    guard_ = copy;
  }
  return reg;
}

Instruction& Decoder::Emit(Instruction instruction) {
  if (instruction.flow == Flow::kNext && instruction.handler == nullptr) Refuse();
  instruction.guard = guard_;
  instruction.guard_flip = guard_flip_;
  instruction.line = statement_->line;
  instruction.starts_statement = !std::exchange(statement_started_, true);
  return kernel_.code.emplace_back(instruction);
}

Instruction& Decoder::Emit(Handler handler, std::initializer_list<Register> operands) {
  Instruction& instruction = Emit({.handler = handler});
  std::copy(operands.begin(), operands.end(), instruction.operands.begin());
  return instruction;
}

Instruction& Decoder::EmitFlow(Flow flow, std::initializer_list<Register> operands) {
  Instruction& instruction = Emit({.flow = flow});
  std::copy(operands.begin(), operands.end(), instruction.operands.begin());
  return instruction;
}

Register Decoder::Compute(Handler handler, std::initializer_list<Register> sources) {
  const Register result = Temporary();
  std::copy(sources.begin(), sources.end(), Emit(handler, {result}).operands.begin() + 1);
  return result;
}

void Decoder::EmitSimple(Handler handler, Type result, std::initializer_list<Type> sources) {
  if (operand_count() != sources.size() + 1) Refuse();
  Instruction instruction{.handler = handler, .operands = {Out(0, result)}};
  for (size_t i = 1; i <= sources.size(); ++i) {
    instruction.operands[i] = In(i, sources.begin()[i - 1]);
  }
  Emit(instruction);
}

void Decoder::EmitMove(Register to, Register from, Type type) {
  Emit(type == kPred ? MovePredicate : ForCell(type, LANEWISE([](T a) { return a; })), {to, from})
      .role = Role::kMove;
}

Instruction Decoder::Access(const Operand& address, Space space) {
  if (address.kind != Operand::kAddress || !address.parts.empty()) Refuse();
  Instruction access{
      .space = space, .role = Role::kOtherAccess, .immediate = static_cast<int64_t>(address.value)};
  const Symbol* symbol = address.name.empty() ? nullptr : FindSymbol(address.name);
  if (symbol == nullptr) {
    if (!address.name.empty()) Refuse("unknown address");
    access.operands[0] = Constant(0, kB64);
  } else if (symbol->space != Space::kRegister) {
    access.space = symbol->space;
    access.immediate += symbol->address;
    access.operands[0] = Constant(0, kB64);
  } else if (symbol->type.bits == 64) {
    access.operands[0] = symbol->address;
  } else {
    // A 32-bit address wraps together with its offset, and compilers rely on that.
    access.operands[0] =
        Compute(Lanewise([](uint32_t a, uint32_t b) -> uint64_t { return a + b; }),
                {static_cast<Register>(symbol->address), Constant(address.value, kB32)});
    access.immediate = 0;
  }
  if (access.space == Space::kParam && calls_.size() > 1) access.space = Space::kLocal;
  return access;
}

void Decoder::NoteStore(Space space, uint32_t bytes) {
  if (space == Space::kShared || space == Space::kGeneric) {
    kernel_.smallest_shared_store = std::min(kernel_.smallest_shared_store, bytes);
  }
  if (space == Space::kGlobal || space == Space::kGeneric) {
    kernel_.smallest_global_store = std::min(kernel_.smallest_global_store, bytes);
  }
}

std::optional<Register> Decoder::ParameterRegister(const Operand& address, uint64_t offset,
                                                   Type type) {
  const Symbol* symbol = FindSymbol(address.name);
  if (symbol == nullptr || symbol->space != Space::kParam) return std::nullopt;
  offset += symbol->address + address.value;
  if (!Region{0, kernel_.parameter_bytes}.Holds(offset, type.bytes()) || offset % type.bytes()) {
    return std::nullopt;
  }
  return UniformRegister(offset, type, true);
}

int Decoder::NewLabel() {
  label_positions_.push_back(0);
  return static_cast<int>(label_positions_.size()) - 1;
}

void Decoder::OpenScope(const std::vector<Statement>& body, size_t start) {
  Scope& scope = scopes_.emplace_back();
  scope.local_top = local_top_;
  for (size_t i = start + 1, depth = 1; depth > 0; ++i) {
    if (body[i].kind == Statement::kOpenScope) ++depth;
    if (body[i].kind == Statement::kCloseScope) --depth;
    if (body[i].kind == Statement::kLabel && depth == 1) {
      scope.labels[body[i].name] = {NewLabel(), &body[i]};
    }
  }
}

void Decoder::DecodeBody(const Function& function, Scope parameters) {
  calls_.push_back({&function, NewLabel()});
  scopes_.push_back(std::move(parameters));
  for (size_t i = 0; i < function.body.size(); ++i) {
    const Statement& statement = function.body[i];
    statement_ = &statement;
    switch (statement.kind) {
      case Statement::kInstruction: DecodeInstruction(statement); break;
      case Statement::kOpenScope: OpenScope(function.body, i); break;
      case Statement::kCloseScope:
        local_top_ = scopes_.back().local_top;
        scopes_.pop_back();
        break;
      case Statement::kLabel:
        label_positions_[FindLabel(statement.name).index] = static_cast<int>(kernel_.code.size());
        break;
      case Statement::kDeclaration:
        if (const Variable& v = statement.variable; v.is_family) {
          scopes_.back().families[v.name] = v.type;
        } else {
          scopes_.back().symbols[v.name] = Place(v);
        }
        break;
    }
  }
  label_positions_[calls_.back().return_label] = static_cast<int>(kernel_.code.size());
  scopes_.pop_back();
  calls_.pop_back();
}

void Decoder::DecodeInstruction(const Statement& statement) {
  std::string_view words = statement.name;
  opcode_ = words.substr(0, words.find('.'));
  for (words.remove_prefix(opcode_.size()); !words.empty();) {
    modifiers_.push_back(words.substr(1, words.find('.', 1) - 1));
    words.remove_prefix(modifiers_.back().size() + 1);
  }
  temporaries_used_ = 0;
  interruptible_ = statement_started_ = false;
  guard_ = statement.guard ? In(Operand{.name = statement.guard->name}, kPred) : kTrue;
  guard_flip_ = statement.guard && statement.guard->negated ? kAllLanes : 0;

  const bool known = DecodeControl() || DecodeMemory(*this) || DecodeConvert(*this) ||
                     DecodeSync(*this) || DecodeMatrix(*this) || DecodeFloat(*this) ||
                     DecodeInteger(*this);
  if (!known || !modifiers_.empty()) Refuse();
  for (const Instruction& instruction : epilogue_) Emit(instruction);
  epilogue_.clear();
}

}  // namespace crossfuse::cudasim
