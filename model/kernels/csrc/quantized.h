// This kernel multiplies by a quantized matrix, whose codes it widens in registers. For each group in turn, it sums the
// products of the codes' values and the inputs, and then applies the zero point and the scales to that sum. No step
// depends on the tile or the thread, so the result is batch-invariant.
//
// The codes are packed as [panel][word][kPanel columns], where a 32-bit word has consecutive codes of one column, lowest
// first. The groups' scales and zero points are [panel][group][kPanel columns].
//
// An *arithmetic* is a class that says how one encoding is multiplied:
//   Input, kBits and kTileRows are the type that inputs are rounded to, the size of a code, and the tallest tile.
//   decode<step>(words) widens the codes step, step + kSteps, ... of each word, as many as 4 bytes of Input hold.
//   start(), add() and total() begin a group's sum, add a step's products to it, and return it as floats.
#pragma once
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "matmul.h"
#include "quantized_inputs.h"

enum Encoding : int64_t { kInt8, kFp8, kInt4 };  // Every encoding from kInt4 on has 4 bits and a table.
enum ScaleType : int64_t { kScaleFloat32, kScaleBfloat16, kScaleFloat16, kScaleFp8, kScaleUint8 };

// This mirrors quantized_arguments() in native/quantized.py. `Weight` in operands.py describes the fields.
struct Quantized {
  const Words* codes;
  const float *table, *scales;
  const void* group_scales;
  const int8_t* zeros;
  const int32_t* input_order;
  int64_t encoding, scale_type, group_size, depth, rounds_inputs, in_bfloat16;
};

// Returns the e4m3 number in the top byte of each word. It is first read as if it were normal. A subnormal one is twice
// that less 2^-6, which is smaller only for those. So the processor never meets a subnormal float, which can be slow.
inline Vec widen_fp8(Words words) {
  const Vec as_normal = (Vec)((words >> 4 & 0x07F00000) + (120 << 23));
  const Vec magnitude = min_lanes(as_normal, fma_lanes(as_normal, broadcast(2), broadcast(-0x1p-6f)));
  return (Vec)((Words)magnitude | (words & 0x80000000));
}

inline Vec load_scales(const Quantized& w, int64_t at) {
  const auto bytes = [&] { return load_unsigned(static_cast<const uint8_t*>(w.group_scales) + at); };
  switch (w.scale_type) {
    case kScaleFloat32: return load(static_cast<const float*>(w.group_scales) + at);
    case kScaleBfloat16: return load(static_cast<const bf16*>(w.group_scales) + at);
    case kScaleFloat16: return load(static_cast<const f16*>(w.group_scales) + at);
    case kScaleFp8: return widen_fp8(bytes() << 24);
    default: return to_floats(bytes());
  }
}

// This is what the arithmetics that keep their inputs in float32 share.
template <int kCodeBits>
struct FloatArithmetic {
  using Input = float;
  static constexpr int kBits = kCodeBits, kTileRows = kQuantizedRows;
  static Words start(const InputGroup&) { return Words{}; }
  static void add(Words& sum, Words w, Words x) { sum = (Words)fma_lanes((Vec)w, (Vec)x, (Vec)sum); }
  static Vec total(Words sum) { return (Vec)sum; }
};

struct Int8InFloats : FloatArithmetic<8> {
  explicit Int8InFloats(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return (Words)to_floats((Words)((Ints)(words << (24 - 8 * kStep)) >> 24)); }
};

struct Fp8InFloats : FloatArithmetic<8> {
  explicit Fp8InFloats(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return (Words)widen_fp8(words << (24 - 8 * kStep)); }
};

// Calls body with each index below kCount as a constant, so that arrays of vectors stay in registers.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kAt>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// A QuantizedProduct does for a quantized matrix what Product in matmul.h does for a plain one. Its stripe is one panel.
template <class Arithmetic>
struct QuantizedProduct {
  using Inputs = GroupedInputs<typename Arithmetic::Input, Arithmetic::kBits>;
  using Buffer = char;
  static constexpr int kWidth = kPanel, kSteps = Inputs::kSteps;
  static constexpr bool kRounds = std::is_integral_v<typename Arithmetic::Input>;
  // The next weights are fetched in this many parts at once. Parts that share a page are read more slowly, so small
  // panels are fetched in spans of several.
  static constexpr int kStreams = 8, kMinSpanBytes = kStreams * 4096;

  const Quantized& w;
  int64_t rows, tiles, span;  // A span's number of panels is a power of two, so that it seldom crosses experts.
  Inputs layout;

  QuantizedProduct(const Quantized& w, int64_t rows, int64_t in, int64_t expert)
      : w(w), rows(rows), tiles(ceil_div(rows, Arithmetic::kTileRows)),
        span(std::bit_ceil<uint64_t>(ceil_div(kMinSpanBytes, panel_bytes()))),
        layout{in, w.depth, w.group_size, w.input_order ? w.input_order + expert * w.depth : nullptr} {}

  int64_t lookahead(int64_t panel) const { return span - panel % span; }
  int64_t first_row(int64_t t) const { return t * rows / tiles; }
  int64_t input_size() const { return rows * layout.row_bytes(); }
  const float* scales() const { return w.scales; }

  template <class RowAt>
  void arrange(int64_t t, const RowAt& row_at, char* inputs) const {
    const int64_t top = first_row(t), height = first_row(t + 1) - top;
    for (int64_t r = 0; r < height; ++r) layout.write(row_at(top + r), r, height, inputs + top * layout.row_bytes());
  }

  // Several tiles share the work of fetching ahead, so that memory stays busy while they reuse this panel.
  const float* multiply(const char* inputs, int64_t panel, int64_t next_panel) const {
    float* sums = zeroed_sums(rows * kPanel);
    // Each panel of a span fetches its share of every part of the next span, which starts at `next_panel`.
    typename Prefetcher<kStreams>::Starts starts;
    for (int i = 0; i < kStreams; ++i)
      starts[i] = bytes_of(next_panel) + (i * span + panel % span) * panel_bytes() / kStreams;
    Prefetcher<kStreams> prefetcher(starts, tiles);
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t top = first_row(t), height = first_row(t + 1) - top;
      unrolled<Arithmetic::kTileRows>([&](auto i) {
        if (height == i + 1) tile<i + 1>(inputs + top * layout.row_bytes(), panel, sums + top * kPanel, prefetcher);
      });
    }
    return sums;
  }

 private:
  int64_t num_words() const { return w.depth * Arithmetic::kBits / 32; }
  int64_t panel_bytes() const { return 2 * num_words() * sizeof(Words); }
  const char* bytes_of(int64_t panel) const { return reinterpret_cast<const char*>(w.codes + 2 * panel * num_words()); }

  template <int kRows>
  [[gnu::noinline, gnu::flatten]] void tile(const char* x, int64_t panel, float* sums,
                                            Prefetcher<kStreams>& shared) const {
    const Quantized w = this->w;  // Copies can stay in registers, since no store can change them.
    Prefetcher<kStreams> prefetcher = shared;
    uint64_t turn = 0;
    const Arithmetic arithmetic(w);
    const int64_t group_size = kRounds ? kRoundedGroup : w.group_size, num_groups = w.depth / group_size;
    const Words* codes = reinterpret_cast<const Words*>(bytes_of(panel));
    for (int64_t group = panel * num_groups; group < (panel + 1) * num_groups; ++group) {
      const InputGroup* heads = reinterpret_cast<const InputGroup*>(x);
      x += kRows * sizeof(InputGroup);
      Words acc[kRows][2];
      unrolled<kRows>([&](auto r) { acc[r][0] = acc[r][1] = Arithmetic::start(heads[r]); });
#pragma GCC unroll 1
      for (const Words* end = codes + group_size * Arithmetic::kBits / 16; codes < end; codes += 2) {
        unrolled<2 * sizeof(Words) / 64>([&](auto) { prefetcher.fetch(turn++); });
        prefetcher.advance(2 * sizeof(Words));
        unrolled<kSteps>([&](auto s) {
          const Words left = arithmetic.template decode<s>(codes[0]), right = arithmetic.template decode<s>(codes[1]);
          unrolled<kRows>([&](auto r) {
            uint32_t word;
            std::memcpy(&word, x + 4 * (r * kSteps + s), sizeof word);
            const Words input = Words{} + word;
            Arithmetic::add(acc[r][0], left, input);
            Arithmetic::add(acc[r][1], right, input);
          });
        });
        x += 4 * kRows * kSteps;
      }
      unrolled<2>([&](auto v) { add_group(w, group * kPanel + v * kLanes, heads, acc, v, sums + v * kLanes); });
    }
    shared.position = prefetcher.position;
  }

  // Adds one group's share to one vector of each row's sums. Its scales and zero points start at `at`.
  template <int kRows>
  static void add_group(const Quantized& w, int64_t at, const InputGroup* heads, const Words (&acc)[kRows][2], int v,
                        float* sums) {
    const auto add = [&](int r, Vec part, Vec scale) {
      store(sums + r * kPanel, fma_lanes(part, scale, load(sums + r * kPanel)));
    };
    if constexpr (kRounds && Arithmetic::kBits == 8) {
      unrolled<kRows>([&](auto r) { add(r, Arithmetic::total(acc[r][v]), broadcast(heads[r].scale)); });
    } else {
      const Vec scale = w.group_scales ? load_scales(w, at) : broadcast(1);
      const Vec zeros = w.zeros ? load(w.zeros + at) : Vec{};
      // In integers, a 4-bit code is multiplied as it is, though it stands for 8 less.
      const Vec offset = broadcast(kRounds ? -8 : 0) - zeros;
      unrolled<kRows>([&](auto r) {
        const Vec total = Arithmetic::total(acc[r][v]);
        add(r, fma_lanes(offset, broadcast(heads[r].sum), kRounds ? total * heads[r].scale : total), scale);
      });
    }
  }
};
