// These kernels add LoRA deltas. `LoraStack` in operands.py describes a, b, ranks, scales and bounds.
#pragma once
#include <vector>

#include "kernel.h"

namespace kernels {

// Sets inner[r][j] to scale * dot(x[r], a[j]) for kRanks rows of a. Each sum is taken in the order of `dot`, but the
// sums advance side by side, so that no multiply-add waits for the one before it.
template <int kRows, int kRanks, class T>
inline void shrink(Strided<float> inner, Strided<const float> x, const T* a, float scale, int64_t in) {
  constexpr int kVecs = 16 / kLanes;
  const int64_t whole = in / 16 * 16;
  Vec sums[kRanks * kVecs][kRows] = {};
  for (int64_t i = 0; i < whole; i += 16) {
#pragma GCC unroll 8
    for (int s = 0; s < kRanks * kVecs; ++s) {
      const int64_t k = i + s % kVecs * kLanes;
      if (s % kVecs == 0) __builtin_prefetch(a + s / kVecs * in + k + 256);
      const Vec weights = load(a + s / kVecs * in + k);
#pragma GCC unroll 2
      for (int r = 0; r < kRows; ++r) add_product(sums[s][r], load(x[r] + k), weights);
    }
  }
  float lanes[kRows][kRanks * 16];
#pragma GCC unroll 16
  for (int s = 0; s < kRanks * kVecs * kRows; ++s) store(lanes[s % kRows] + s / kRows * kLanes, sums[s / kRows][s % kRows]);
  for (int r = 0; r < kRows; ++r)
    for (int j = 0; j < kRanks; ++j) {
      float sum = sum8(load8(lanes[r] + 16 * j) + load8(lanes[r] + 16 * j + 8));
      for (int64_t k = whole; k < in; ++k) sum = std::fma(x[r][k], widen(a[j * in + k]), sum);
      inner[r][j] = sum * scale;
    }
}

// Adds scale * B A x to `width` columns of y, for kRows rows. a is [lora_rank][in], and b has lora_rank rows.
template <int kRows, class T>
void add_delta(Strided<float> y, Strided<const float> x, const T* a, Strided<const T> b, float scale, int64_t lora_rank,
               int64_t in, int64_t width) {
  constexpr int kRanks = kLanes == 16 ? 8 : 4 / kRows;  // The sums of this many ranks fit the registers.
  static thread_local std::vector<float> buffer;
  buffer.resize(kRows * lora_rank);
  float* inner = buffer.data();
  int64_t j = 0;
  for (; j + kRanks <= lora_rank; j += kRanks) shrink<kRows, kRanks>({inner + j, lora_rank}, x, a + j * in, scale, in);
  for (; j < lora_rank; ++j) shrink<kRows, 1>({inner + j, lora_rank}, x, a + j * in, scale, in);
  add_weighted_rows<kRows>(y, {inner, lora_rank}, b, lora_rank, width, b.data + 256);
}

inline void rescale_row(float* y, const float* gains, const float* shifts, int64_t width) {
  for (int64_t i = 0; i < width; ++i) y[i] = y[i] * gains[i] + shifts[i];
}

// Two rows with the same adapter, which share the loads of its matrices. An adapter's odd row is both of them.
struct RowPair {
  int64_t first, second;
};

// Returns the rows that have an adapter, paired and sorted by slot, so that a thread finds a slot's matrices in cache.
inline std::vector<RowPair> pair_rows(const int64_t* slots, int64_t rows) {
  std::vector<int64_t> order;
  for (int64_t row = 0; row < rows; ++row)
    if (slots[row] >= 0) order.push_back(row);
  std::ranges::stable_sort(order, {}, [&](int64_t row) { return slots[row]; });
  std::vector<RowPair> pairs;
  for (size_t i = 0; i < order.size(); ++i) {
    const int64_t first = order[i];
    if (i + 1 < order.size() && slots[order[i + 1]] == slots[first]) ++i;
    pairs.push_back({first, order[i]});
  }
  return pairs;
}

// A task is one part of the projection for one pair of rows. factors is [slot][2][out], or null.
void add_lora(Pool& pool, float* y, const float* x, const void* a, const void* b, const int64_t* ranks,
              const float* scales, const int64_t* bounds, const float* factors, const int64_t* slots, int64_t dtype,
              int64_t rows, int64_t in, int64_t out, int64_t num_parts, int64_t max_rank) {
  const std::vector<RowPair> pairs = pair_rows(slots, rows);
  with_float_type(dtype, [&]<class T>(T*) {
    pool.run(pairs.size() * num_parts, [&](int64_t task) {
      const auto [first, second] = pairs[task / num_parts];
      const int64_t slot = slots[first], part = task % num_parts, entry = slot * num_parts + part;
      const int64_t left = bounds[part], width = bounds[part + 1] - left, count = first == second ? 1 : 2;
      const Strided<float> outputs{y + first * out + left, (second - first) * out};
      if (ranks[entry]) {
        const auto add = count == 1 ? add_delta<1, T> : add_delta<2, T>;
        add(outputs, {x + first * in, (second - first) * in}, static_cast<const T*>(a) + entry * max_rank * in,
            {static_cast<const T*>(b) + slot * max_rank * out + left, out}, scales[entry], ranks[entry], in, width);
      }
      for (int64_t r = 0; factors && r < count; ++r)
        rescale_row(outputs[r], factors + 2 * slot * out + left, factors + (2 * slot + 1) * out + left, width);
    });
  });
}

}  // namespace kernels

EXPORT(add_lora)
