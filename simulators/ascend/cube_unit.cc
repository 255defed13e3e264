// The cube core's instructions, with the layouts and limits that the vendor publishes for the 910B.
// They follow its manual, and not the plugin's table.
#include <algorithm>
#include <cstring>
#include <vector>

#include "core.h"
#include "crossfuse/simulator/half.h"

namespace crossfuse::ascendsim {
namespace {

using simulator::Bfloat;
using simulator::Half;

constexpr size_t kFractal = 512, kLines = 16;  // Of an operand's fractal, each of one block.
constexpr size_t kSumLine = 64;                // The bytes of 16 sums.

// In the order of kernel_operator.inc.
enum Quantization { kNoQuant, kToHalf, kToBfloat };

size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }

void CheckField(const char* name, size_t value, size_t low, size_t high) {
  if (value >= low && value <= high) return;
  Violation("%s is %zu, and must be from %zu to %zu", name, value, low, high);
}

// A tensor in one of the cube core's buffers, through which accesses are recorded.
class Region {
 public:
  Region(Core& core, const sim_operand& tensor, sim_space space, size_t bytes, int alignment)
      : core_(core),
        data_(core.Operand(tensor, bytes, alignment, space)),
        start_(core.AddressOf(data_)) {}

  const char* Read(size_t offset, size_t bytes) const {
    core_.Read(start_ + offset, bytes);
    return data_ + offset;
  }
  char* Write(size_t offset, size_t bytes) const {
    core_.Write(start_ + offset, bytes);
    return data_ + offset;
  }

 private:
  Core& core_;
  char* const data_;
  const size_t start_;
};

template <typename Sum>
Sum Widen(int type, const char* element) {
  uint16_t bits = 0;
  float single = 0;
  switch (type) {
    case sim_i8: return static_cast<int8_t>(*element);
    case sim_f32: return std::memcpy(&single, element, 4), static_cast<Sum>(single);
    default:
      std::memcpy(&bits, element, 2);
      return static_cast<Sum>(type == sim_f16 ? Half::Widen(bits) : Bfloat::Widen(bits));
  }
}

// The terms of one fractal are summed exactly, and each such sum is then rounded into the total.
// Integers saturate.
template <typename Sum, typename Exact>
void Multiply(int type, const Region& sums, const Region& a, const Region& b, const sim_product& p,
              size_t a_pitch) {
  const size_t size = kTypes[type].size, depth = kBlock / size;
  const size_t down = CeilDiv(p.m, kLines), across = CeilDiv(p.n, kLines);
  const auto unpack = [&](const Region& from, size_t fractal, Exact(&to)[32][kLines]) {
    const char* const start = from.Read(fractal * kFractal, kFractal);
    for (size_t line = 0; line < kLines; ++line) {
      for (size_t k = 0; k < depth; ++k) {
        to[k][line] = Widen<Exact>(type, start + line * kBlock + k * size);
      }
    }
  };
  // Nz: fractal (i, j) is number j * down + i.
  const size_t bytes = down * across * kLines * kSumLine;
  std::vector<Sum> totals(bytes / sizeof(Sum));
  if (!p.from_zero) std::memcpy(totals.data(), sums.Read(0, bytes), bytes);
  struct Fractal {
    Exact at[32][kLines];  // By term, and by row of a or column of b.
  };
  std::vector<Fractal> right(across);
  for (size_t first = 0; first < p.k; first += depth) {
    const size_t step = first / depth, terms = std::min(depth, p.k - first);
    for (size_t j = 0; j < across; ++j) unpack(b, step * across + j, right[j].at);  // Zn
    for (size_t i = 0; i < down; ++i) {
      Fractal left;
      unpack(a, i * a_pitch + step, left.at);  // Zz
      for (size_t j = 0; j < across; ++j) {
        for (size_t row = 0; row < std::min(kLines, p.m - i * kLines); ++row) {
          Exact line[kLines] = {};
          for (size_t k = 0; k < terms; ++k) {
            for (size_t n = 0; n < kLines; ++n) line[n] += left.at[k][row] * right[j].at[k][n];
          }
          Sum* const total = &totals[((j * down + i) * kLines + row) * kLines];
          for (size_t n = 0; n < kLines; ++n) {
            Exact x = total[n] + line[n];
            if constexpr (std::is_integral_v<Sum>) x = std::clamp<Exact>(x, INT32_MIN, INT32_MAX);
            total[n] = static_cast<Sum>(x);
          }
        }
      }
    }
  }
  // Nothing says what lies past the last row and column.
  for (size_t i = 0; i < totals.size(); ++i) {
    const size_t line = i / kLines, rows = down * kLines;
    if (line % rows >= p.m || line / rows * kLines + i % kLines >= p.n) {
      std::memset(&totals[i], simulator::kPoison, sizeof(Sum));
    }
  }
  std::memcpy(sums.Write(0, bytes), totals.data(), bytes);
}

}  // namespace
}  // namespace crossfuse::ascendsim

using namespace crossfuse::ascendsim;

void __sim_stage(sim_operand to, char* from, sim_staging p) {
  Core& core = Core::Running();
  core.Issue(sim_load, "DataCopy to Nz");
  const size_t size = kTypes[to.type].size, bytes = p.lanes * size;
  if (size == 8) Violation("DataCopy to Nz does not take %s", kTypes[to.type].name);
  if (p.matrices != 1 || p.line_step != 1) Violation("this form of DataCopy is not modelled");
  CheckField("nValue", p.lines, 0, 16384);
  CheckField("srcDValue", p.stride, 1, 65535);
  CheckField("dstNzC0Stride", p.strip_step, 1, 16384);
  if (p.lines == 0 || p.lanes == 0) return;
  const size_t strips = CeilDiv(bytes, kBlock);
  if (strips > 1 && p.lines > p.strip_step) Violation("DataCopy to Nz overlaps its own result");
  const Region staged(core, to, sim_l1, ((strips - 1) * p.strip_step + p.lines) * kBlock, kBlock);
  for (size_t line = 0; line < p.lines; ++line) {
    core.CheckGlobal(from + line * p.stride * size, bytes);
  }
  for (size_t strip = 0; strip < strips; ++strip) {
    char* const blocks = staged.Write(strip * p.strip_step * kBlock, size_t{p.lines} * kBlock);
    std::memset(blocks, 0, size_t{p.lines} * kBlock);
    for (size_t line = 0; line < p.lines; ++line) {
      std::memcpy(blocks + line * kBlock, from + line * p.stride * size + strip * kBlock,
                  std::min<size_t>(kBlock, bytes - strip * kBlock));
    }
  }
  core.traffic.loaded += p.lines * bytes;
}

// A square of bytes is two fractals, one above the other, and one of words is two side by side.
// That holds before and after it is transposed.
void __sim_feed(sim_operand to, sim_operand from, sim_feeding p) {
  Core& core = Core::Running();
  const char* const name = p.squares ? "LoadDataWithTranspose" : "LoadData";
  core.Issue(sim_feed, name);
  const size_t size = kTypes[to.type].size, width = kBlock / size;
  const bool is_short = to.type == sim_i16 || to.type == sim_u16;
  if (size == 8 || (p.squares && is_short) || (p.transpose && !p.squares && size != 2)) {
    Violation("%s does not take or transpose %s", name, kTypes[to.type].name);
  }
  if (p.start != 0 || p.backwards) Violation("this form of %s is not modelled", name);
  if (p.repeats == 0) return;
  const size_t fractals = p.squares && size != 2 ? 2 : 1;
  const size_t from_step = p.from_step * fractals * kFractal, to_step = (p.gap + 1) * kFractal;
  const size_t split = (fractals - 1) * (p.fractal_gap + 1) * kFractal;
  const Region source(core, from, sim_l1, (p.repeats - 1) * from_step + fractals * kFractal,
                      kBlock);
  const Region target(core, to, to.space == sim_l0b ? sim_l0b : sim_l0a,
                      (p.repeats - 1) * to_step + split + kFractal, kFractal);
  if (split != 0 && split % to_step == 0 && split / to_step < p.repeats) {
    Violation("%s overlaps its own result", name);
  }
  for (size_t i = 0; i < p.repeats; ++i) {
    const char* const in = source.Read(i * from_step, fractals * kFractal);
    char* const out[] = {target.Write(i * to_step, kFractal),
                         target.Write(i * to_step + split, kFractal)};
    if (!p.transpose) {
      std::memcpy(out[0], in, kFractal);
      continue;
    }
    const auto fractal = [&](size_t line, size_t lane) { return line / kLines + lane / width; };
    const auto within = [&](size_t line, size_t lane) {
      return line % kLines * kBlock + lane % width * size;
    };
    for (size_t x = 0, side = std::max(kLines, width); x < side; ++x) {
      for (size_t y = 0; y < side; ++y) {
        std::memcpy(out[fractal(y, x)] + within(y, x), in + fractal(x, y) * kFractal + within(x, y),
                    size);
      }
    }
  }
}

void __sim_multiply(sim_operand sums, sim_operand a, sim_operand b, sim_product p) {
  Core& core = Core::Running();
  core.Issue(sim_matrix, "Mmad");
  const bool is_float = a.type == sim_f16 || a.type == sim_bf16 || a.type == sim_f32;
  if (a.type != b.type ||
      !(is_float ? sums.type == sim_f32 : a.type == sim_i8 && sums.type == sim_i32)) {
    Violation("Mmad does not take %s and %s to %s", kTypes[a.type].name, kTypes[b.type].name,
              kTypes[sums.type].name);
  }
  for (const unsigned size : {p.m, p.n, p.k}) CheckField("a size of Mmad", size, 0, 4095);
  if (p.unusual) Violation("this form of Mmad is not modelled");
  if (p.m == 1) Violation("Mmad of one row reads a plain vector, which is not modelled");
  if (p.m == 0 || p.n == 0 || p.k == 0) return;
  const size_t down = CeilDiv(p.m, kLines), across = CeilDiv(p.n, kLines);
  const size_t deep = CeilDiv(p.k * kTypes[a.type].size, kBlock);
  const size_t a_pitch = p.aligns_k && a.type == sim_f32 ? 2 * CeilDiv(p.k, 16) : deep;
  const Region left(core, a, sim_l0a, ((down - 1) * a_pitch + deep) * kFractal, kFractal);
  const Region right(core, b, sim_l0b, deep * across * kFractal, kFractal);
  const Region totals(core, sums, sim_l0c, down * across * kLines * kSumLine, 1024);
  (is_float ? Multiply<float, double> : Multiply<int32_t, int64_t>)(a.type, totals, left, right, p,
                                                                    a_pitch);
  // The hardware orders a product with the next one only if it is large.
  if ((p.m / 16) * (p.n / 16) >= 10) core.Barrier(sim_matrix);
}

void __sim_fixpipe(char* to, int type, sim_operand from, sim_fixing p) {
  Core& core = Core::Running();
  core.Issue(sim_fix, "Fixpipe");
  const int wanted = p.cast == kToHalf ? sim_f16 : p.cast == kToBfloat ? sim_bf16 : from.type;
  if (type != wanted || (from.type != sim_f32 && (from.type != sim_i32 || p.cast != kNoQuant))) {
    Violation("Fixpipe does not take %s to %s with that quantPre", kTypes[from.type].name,
              kTypes[type].name);
  }
  if (p.unusual) Violation("this form of Fixpipe is not modelled");
  CheckField("nSize", p.columns, 0, 4095);
  CheckField("mSize", p.rows, 0, 8192);
  CheckField("dstStride", p.stride, 1, UINT32_MAX);
  if (p.rows == 0 || p.columns == 0) return;
  if (p.rows > 1 && p.stride < p.columns) Violation("Fixpipe overlaps its own result");
  const size_t size = kTypes[type].size, strips = CeilDiv(p.columns, kLines);
  const Region sums(core, from, sim_l0c, ((strips - 1) * p.strip_step + p.rows) * kSumLine,
                    kSumLine);
  for (size_t row = 0; row < p.rows; ++row) {
    char* const line = to + row * p.stride * size;
    core.CheckGlobal(line, p.columns * size);
    for (size_t strip = 0; strip < strips; ++strip) {
      const char* const in = sums.Read((strip * p.strip_step + row) * kSumLine, kSumLine);
      const size_t count = std::min(kLines, p.columns - strip * kLines);
      char* const out = line + strip * kLines * size;
      if (p.cast == kNoQuant) std::memcpy(out, in, count * size);
      for (size_t i = 0; p.cast != kNoQuant && i < count; ++i) {
        const float x = Widen<float>(sim_f32, in + i * 4);
        const uint16_t bits = p.cast == kToHalf ? Half::Nearest(x) : Bfloat::Nearest(x);
        std::memcpy(out + i * size, &bits, size);
      }
    }
  }
  core.traffic.stored += uint64_t{p.rows} * p.columns * size;
}
