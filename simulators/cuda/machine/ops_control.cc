// Branches, calls and the ways for a thread to end.

#include <cstring>

#include "machine/access.h"
#include "machine/decoder.h"
#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

void Trap(Warp& warp, const Instruction& instruction, Mask lanes) {
  FailAt(warp, instruction, std::countr_zero(lanes), CUDA_ERROR_LAUNCH_FAILED, "trap");
}

// The instruction's address is that of the call's first argument, which points to the message. The
// driver fetches that from global memory.
void FailAssertion(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int lane = std::countr_zero(lanes);
  uint64_t address = 0;
  const Access argument(warp, instruction, Mask{1} << lane, AccessKind::kRead, sizeof(address));
  std::memcpy(&address, argument.host[lane], sizeof(address));
  const Allocation* memory = warp.launch().memory->Find(address);
  if (memory == nullptr) {
    FailAt(warp, instruction, lane, CUDA_ERROR_ILLEGAL_ADDRESS,
           "an assertion's message is not in global memory");
  }
  const char* text = memory->At(address);
  const std::string message(text, strnlen(text, memory->address + memory->size - address));
  FailAt(warp, instruction, lane, CUDA_ERROR_ASSERT, "Assertion `" + message + "` failed");
}

void BadBranchIndex(Warp& warp, const Instruction& instruction, Mask lanes) {
  FailAt(warp, instruction, std::countr_zero(lanes), CUDA_ERROR_INVALID_PC,
         "a branch index is out of range");
}

}  // namespace

bool Decoder::DecodeControl() {
  if (opcode_ == "bra") {
    Take("uni");
    EmitFlow(Flow::kBranch).immediate = FindLabel(operand(0).name).index;
  } else if (opcode_ == "brx" && !statement_->guard && Take("idx")) {
    Take("uni");
    MayBeInterrupted();
    const Register index = In(0, kB32), chosen = Temporary();
    uint32_t position = 0;
    for (const Operand& target : FindLabel(operand(1).name).statement->operands) {
      Emit(Lanewise([](uint32_t a, uint32_t b) { return a == b; }),
           {chosen, index, Constant(position++, kB32)});
      Instruction& branch = EmitFlow(Flow::kBranch);
      branch.guard = chosen;
      branch.immediate = FindLabel(target.name).index;
    }
    Emit(BadBranchIndex, {});
  } else if (opcode_ == "exit" || (opcode_ == "ret" && calls_.size() == 1)) {
    Take("uni");
    EmitFlow(Flow::kExit);
  } else if (opcode_ == "ret") {
    Take("uni");
    EmitFlow(Flow::kBranch).immediate = calls_.back().return_label;
  } else if (opcode_ == "trap") {
    Emit(Trap, {});
  } else if (opcode_ == "call") {
    DecodeCall();
  } else {
    return false;
  }
  return true;
}

void Decoder::DecodeCall() {
  Take("uni");
  if (!modifiers_.empty()) Refuse();
  const size_t name_index = operand(0).kind == Operand::kList ? 1 : 0;
  if (operand(name_index).name == "__assertfail") {
    const std::vector<Operand>& arguments = operand(name_index + 1).parts;
    if (arguments.empty()) Refuse("the wrong number of arguments");
    Operand message = arguments.front();
    message.kind = Operand::kAddress;
    Instruction call = Access(message, Space::kParam);
    call.handler = FailAssertion;
    Emit(call);
    return;
  }
  const Function* callee = FindFunction(operand(name_index).name);
  if (callee == nullptr) Refuse("an indirect or external call");
  for (const Call& call : calls_) {
    if (call.function == callee) Refuse("a recursive call");
  }
  // The callee's parameters become other names for the caller's arguments.
  Scope parameters;
  const auto bind = [&](const std::vector<Variable>& formals, size_t list) {
    if (formals.empty()) return;
    if (operand(list).parts.size() != formals.size()) Refuse("the wrong number of arguments");
    for (size_t i = 0; i < formals.size(); ++i) {
      const Symbol* argument = FindSymbol(operand(list).parts[i].name);
      if (argument == nullptr || argument->space != Space::kLocal) Refuse("a register argument");
      parameters.symbols[formals[i].name] = *argument;
    }
  };
  bind(callee->results, 0);
  bind(callee->parameters, name_index + 1);

  const int after = NewLabel();
  if (statement_->guard) {
    Instruction& skip = EmitFlow(Flow::kBranch);
    skip.guard_flip = ~skip.guard_flip;
    skip.immediate = after;
  }
  DecodeBody(*callee, std::move(parameters));
  label_positions_[after] = static_cast<int>(kernel_.code.size());
}

}  // namespace crossfuse::cudasim
