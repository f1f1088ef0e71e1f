// y = x W^T. Each output is one chain of multiply-adds in the order of k, whatever tile or thread it falls to.
//
// W is packed as [panel][k / group][2 * kLanes columns][group], with a group of 2 for bf16 and 1 for other types.
// The file that includes this one supplies Vec, kLanes, kMaxRows, kSpreadSums, Input<W> and accumulate().
#pragma once
#include <cstring>
#include <type_traits>
#include <vector>

#include "numbers.h"
#include "pool.h"

constexpr int kPanel = 2 * kLanes;
constexpr int kStripe = 64;            // columns in a task; W is padded to whole stripes
constexpr int64_t kDepthBlock = 1024;  // so that a stripe's block stays in cache while the row tiles pass over it
constexpr int kPrefetchBytes = 1024;

template <class W>
constexpr int kGroup = std::is_same_v<W, bf16> ? 2 : 1;

// Adds `depth` terms to sums[kRows][kStripe], for kPanels panels. x is [k / group][kRows][group].
template <class W, int kRows, int kPanels>
inline void tile(const Input<W>* x, const W* w, int64_t panel_size, int64_t depth, float* sums) {
  Vec acc[kPanels][kRows][2];
#pragma GCC unroll 32
  for (int i = 0; i < kPanels * kRows * 2; ++i) {
    const int p = i / (2 * kRows), r = i / 2 % kRows, half = i % 2;
    acc[p][r][half] = load(sums + r * kStripe + p * kPanel + half * kLanes);
  }
  for (int64_t k = 0; k < depth; k += kGroup<W>) {
#pragma GCC unroll 4
    for (int p = 0; p < kPanels; ++p) {
      const W* weights = w + p * panel_size + k * kPanel;
      for (size_t line = 0; line < kGroup<W> * kPanel * sizeof(W); line += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(weights) + kPrefetchBytes + line);
      accumulate<kRows>(acc[p], x + k * kRows, weights);
      asm volatile("" : "+r"(x));  // reloading x for the next panel is cheaper than the registers to keep it
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kPanels * kRows * 2; ++i) {
    const int p = i / (2 * kRows), r = i / 2 % kRows, half = i % 2;
    store(sums + r * kStripe + p * kPanel + half * kLanes, acc[p][r][half]);
  }
}

// Few rows take several panels at once: more independent sums, and more streams from memory. They keep at
// most kSpreadSums registers of sums, beyond which the compiler starts to spill them.
template <class W, int kRows = kMaxRows>
void stripe(int64_t rows, const Input<W>* x, const W* w, int64_t panel_size, int64_t depth, float* sums) {
  if constexpr (kRows > 1)
    if (rows < kRows) return stripe<W, kRows - 1>(rows, x, w, panel_size, depth, sums);
  constexpr int kPanels = std::clamp<int>(std::bit_floor(unsigned{kSpreadSums / (2 * kRows)}), 1, kStripe / kPanel);
  for (int p = 0; p < kStripe / kPanel; p += kPanels)
    tile<W, kRows, kPanels>(x, w + p * panel_size, panel_size, depth, sums + p * kPanel);
}

template <class W>
void matmul(Pool& pool, const float* x, const W* w, const float* scales, float* y, int64_t rows, int64_t in,
            int64_t out) {
  constexpr int kG = kGroup<W>;
  const int64_t depth = ceil_div(in, kG) * kG, tiles = ceil_div(rows, kMaxRows);
  const auto first_row = [&](int64_t t) { return std::min(t * kMaxRows, rows); };

  static thread_local std::vector<Input<W>> input_buffer;
  input_buffer.resize(std::max<size_t>(input_buffer.size(), rows * depth));
  Input<W>* inputs = input_buffer.data();
  pool.run(tiles, [&](int64_t t) {
    const int64_t top = first_row(t), height = first_row(t + 1) - top;
    for (int64_t r = 0; r < height; ++r) {
      const float* from = x + (top + r) * in;
      Input<W>* to = inputs + top * depth + r * kG;
      for (int64_t k = 0; k < depth; k += kG)
        for (int g = 0; g < kG; ++g) narrow(k + g < in ? from[k + g] : 0.0f, to + k * height + g);
    }
  });

  pool.run(ceil_div(out, kStripe), [&](int64_t s) {
    static thread_local std::vector<float> sum_buffer;
    sum_buffer.assign(rows * kStripe, 0.0f);
    float* sums = sum_buffer.data();
    const int64_t block = tiles > 1 ? kDepthBlock : depth;
    for (int64_t k = 0; k < depth; k += block)
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t top = first_row(t), height = first_row(t + 1) - top;
        stripe<W>(height, inputs + top * depth + k * height, w + s * kStripe * depth + k * kPanel, depth * kPanel,
                  std::min(block, depth - k), sums + top * kStripe);
      }
    const int64_t left = s * kStripe, width = std::min<int64_t>(kStripe, out - left);
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < width; ++c) y[r * out + left + c] = sums[r * kStripe + c] * (scales ? scales[left + c] : 1);
  });
}

// Writes a row-major [out, in] matrix in the packed order, into zeroed memory.
template <class W>
void pack(Pool& pool, const W* from, W* to, int64_t in, int64_t out) {
  constexpr int kG = kGroup<W>;
  const int64_t depth = ceil_div(in, kG) * kG;
  pool.run(ceil_div(out, kPanel), [&](int64_t p) {
    const int64_t width = std::min<int64_t>(kPanel, out - p * kPanel);
    for (int64_t begin = 0; begin < in; begin += 64)
      for (int64_t c = 0; c < width; ++c)
        for (int64_t k = begin; k < std::min(in, begin + 64); ++k)
          to[p * kPanel * depth + (k / kG * kPanel + c) * kG + k % kG] = from[(p * kPanel + c) * in + k];
  });
}
