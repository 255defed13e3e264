#include "simt/emulate_subgroups.h"

#include <algorithm>
#include <utility>

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::simt {
namespace {

using c::Block;
using c::Intrinsic;
using c::Statement;
using c::Value;

// Whether it is that call, or names its result. Emitters use these calls in no other way.
template <Intrinsic kWhich>
bool Calls(const Statement& statement) {
  static const std::string* const name = new std::string(c::Function{kWhich}.name());
  if (statement.operands.empty()) return false;
  const Value& value = statement.operands.back();
  return value->kind == Value::Kind::kCall && value->name == *name;
}

bool IsExchange(const Statement& s) {
  return Calls<Intrinsic::kShuffle>(s) || Calls<Intrinsic::kShuffleXor>(s) ||
         Calls<Intrinsic::kBallot>(s);
}

bool Contains(const Block& block, bool (*wanted)(const Statement&)) {
  return std::ranges::any_of(block, [&](const Statement& s) {
    return wanted(s) || Contains(s.body, wanted) || Contains(s.otherwise, wanted);
  });
}

bool CanMove(const Statement& s) {
  return s.kind == Statement::Kind::kDeclare || s.kind == Statement::Kind::kAssign;
}

// Sorts statements by how many rounds of exchanges must come before each.
class Rounds {
 public:
  struct Round {
    Block work, exchanges;  // In that order.
  };

  void Add(Statement statement) {
    const bool exchanges = IsExchange(statement);
    const auto impure = [](const Value& value) { return !value->pure; };
    int round = 0;
    for (const Value& operand : statement.operands) round = std::max(round, Earliest(operand));
    // Whatever touches memory or a variable keeps its order.
    if (std::ranges::any_of(exchanges ? statement.operands[1]->operands : statement.operands,
                            impure)) {
      round = std::max(round, ordered_);
      ordered_ = round + exchanges;
    }
    if (statement.kind == Statement::Kind::kDeclare) {
      known_from_[statement.operands[0]->name] = round + exchanges;
    }
    if (round >= std::ssize(rounds_)) rounds_.resize(round + 1);
    (exchanges ? rounds_[round].exchanges : rounds_[round].work).push_back(std::move(statement));
  }

  std::vector<Round> Take() { return std::move(rounds_); }

 private:
  int Earliest(const Value& value) const {
    if (value->kind == Value::Kind::kName) {
      const auto known = known_from_.find(value->name);
      return known == known_from_.end() ? 0 : known->second;
    }
    int round = 0;
    for (const Value& operand : value->operands) round = std::max(round, Earliest(operand));
    return round;
  }

  std::vector<Round> rounds_;
  absl::flat_hash_map<std::string, int> known_from_;
  int ordered_ = 0;
};

class Emulator {
 public:
  Emulator(Value thread, int threads, int width)
      : thread_(std::move(thread)), threads_(threads), width_(width) {}

  void Rewrite(Statement& statement) {
    if (Calls<Intrinsic::kBarrier>(statement)) busy_ = 0;
    if (!Contains(statement.body, IsExchange) && !Contains(statement.otherwise, IsExchange)) return;
    // A loop's body also follows itself, and may be left anywhere.
    const bool is_loop = statement.kind != Statement::Kind::kIf;
    const int before = busy_ = is_loop ? kBothHalves : busy_;
    Rewrite(statement.body);
    const int after = std::exchange(busy_, before);
    Rewrite(statement.otherwise);
    busy_ |= after;
  }

 private:
  static constexpr int kBothHalves = 3, kHalfWords = kExchangeBytes / 8;

  void Rewrite(Block& block) {
    Block old = std::exchange(block, {});
    for (auto next = old.begin(); next != old.end();) {
      if (!IsExchange(*next)) {
        Rewrite(block.emplace_back(std::move(*next++)));
        continue;
      }
      auto end = std::find_if_not(next, old.end(), CanMove);
      while (!IsExchange(end[-1])) --end;
      Rounds rounds;
      while (next != end) rounds.Add(std::move(*next++));
      for (auto& [work, exchanges] : rounds.Take()) {
        std::ranges::move(work, std::back_inserter(block));
        const size_t most = kHalfWords / threads_;
        for (size_t first = 0; first < exchanges.size(); first += most) {
          Exchange(absl::MakeConstSpan(exchanges).subspan(first, most), block);
        }
      }
    }
  }

  void Exchange(absl::Span<const Statement> exchanges, Block& out) {
    const Statement barrier = {Statement::Kind::kCall, {c::Call({Intrinsic::kBarrier})}};
    if (busy_ == kBothHalves) out.push_back(barrier);
    const int half = busy_ == 1 ? 1 : 0;
    busy_ = 1 << half;
    const Value words = c::Reinterpret(c::kU32, c::Name(c::Shared(c::kU8), kExchangeArray));
    const auto word = [&](int exchange, const Value& thread) {
      return c::Load(words + (thread + (half * kHalfWords + exchange * threads_)));
    };
    for (int i = 0; i < exchanges.size(); ++i) {
      const Value given = c::Cast(c::kU32, exchanges[i].operands[1]->operands[0]);
      out.push_back({Statement::Kind::kAssign, {word(i, thread_), given}});
    }
    out.push_back(barrier);
    const Value leader = thread_ & c::Constant(c::kU32, -width_);
    for (int i = 0; i < exchanges.size(); ++i) {
      const Value& argument = exchanges[i].operands[1]->operands.back();
      Value result;
      if (Calls<Intrinsic::kShuffle>(exchanges[i])) {
        result = word(i, leader + argument);
      } else if (Calls<Intrinsic::kShuffleXor>(exchanges[i])) {
        result = word(i, thread_ ^ argument);
      } else {
        result = c::Cast(c::kU64, word(i, leader));
        for (int lane = 1; lane < width_; ++lane) {
          result = result | (c::Cast(c::kU64, word(i, leader + lane)) << lane);
        }
      }
      out.push_back({Statement::Kind::kDeclare, {exchanges[i].operands[0], result}});
    }
  }

  const Value thread_;
  const int threads_, width_;
  int busy_ = 0;  // A bit for each half that some thread may still be reading.
};

}  // namespace

bool Synchronizes(const Block& code) {
  return Contains(code, IsExchange) || Contains(code, Calls<Intrinsic::kBarrier>);
}

bool EmulateSubgroups(Statement& code, const Value& thread, int threads, int subgroup_width) {
  if (!Contains(code.body, IsExchange) && !Contains(code.otherwise, IsExchange)) return false;
  Emulator(thread, threads, subgroup_width).Rewrite(code);
  return true;
}

}  // namespace crossfuse::simt
