// This kernel multiplies by a bf16 matrix on a processor that has no bf16 products. It uses 16-bit integers, of which one
// instruction multiplies twice as many as of floats. The error is about an eighth of that from rounding inputs to bf16.
//
// The depth is cut into groups. Each row of inputs has a scale for each group, and each output's weights have one scale.
// The scales bound a group's Euclidean norms, whose product bounds its sum, so that sum fits 32 bits and is exact.
// The groups' sums are then added in order, in float32. No step depends on the tile or the thread.
#pragma once
#include <numeric>
#include <vector>

#include "matmul.h"
#include "quantized_inputs.h"

// With the most that rounding can add to each, the product of these two is below 2^31.
constexpr float kMaxInputNorm = 32750, kMaxWeightNorm = 65500;
constexpr int64_t kMaxFixedGroup = 256, kFixedGroupMultiple = 32;

inline int64_t fixed_group_size(int64_t depth) {
  return round_up(ceil_div(depth, ceil_div(depth, kMaxFixedGroup)), kFixedGroupMultiple);
}

// Returns the smallest scale that keeps `count` values in 16 bits and their norm within `max_norm`, or NaN if one of them
// is not finite. It is a power of two, so that all but the smallest bf16 values stay exact. `count` is a multiple of 8.
inline float fixed_scale(const float* values, int64_t count, float max_norm) {
  __m256 maxima = _mm256_set1_ps(1e-30f), squares = _mm256_setzero_ps();
  for (int64_t i = 0; i < count; i += 8)
    maxima = _mm256_max_ps(maxima, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load8(values + i)));
  const float largest = max8(maxima), reciprocal = 1 / largest;  // The squares of the values themselves could overflow.
  for (int64_t i = 0; i < count; i += 8) {
    const __m256 ratios = load8(values + i) * reciprocal;
    squares = _mm256_fmadd_ps(ratios, ratios, squares);
  }
  const float least = largest * std::max(std::sqrt(sum8(squares)) / max_norm, 1.0f / 32767);
  return std::isnan(least) ? least : std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7FFFFF) & 0x7F800000);
}

inline void round_to_fixed(const float* values, int64_t count, float scale, int16_t* to) {
  const float reciprocal = 1 / scale;
  for (int64_t i = 0; i < count; i += 8) round8(load8(values + i) * reciprocal, to + i);
}

// Returns a row in float32, followed by zeros up to a multiple of 8. The result lasts until this thread's next call.
template <class T>
const float* padded_floats(const T* row, int64_t count) {
  if constexpr (std::is_same_v<T, float>)
    if (count % 8 == 0) return row;
  static thread_local std::vector<float> buffer;
  buffer.assign(round_up(count, 8), 0.0f);
  std::transform(row, row + count, buffer.data(), [](T value) { return widen(value); });
  return buffer.data();
}

// Converts one output's weights, and returns their scale. `to` has room for a multiple of 8.
inline float fix_weights(const bf16* row, int64_t in, int16_t* to) {
  const float* values = padded_floats(row, in);
  const int64_t padded = round_up(in, 8), group = fixed_group_size(round_up(in, 2));
  float scale = 0;
  for (int64_t k = 0; k < in && !std::isnan(scale); k += group)
    scale = std::max(fixed_scale(values + k, std::min(group, padded - k), kMaxWeightNorm), scale);
  round_to_fixed(values, padded, scale, to);
  return scale;
}

struct FixedPoint {
  const int16_t* values;  // These are packed as in matmul.h.
  const float* scales;    // [out]
};

// The inputs are arranged as in Product, and followed by their scales as [group][row].
struct FixedPointProduct : Product<int16_t, int16_t> {
  const float* output_scales;
  int64_t group;

  FixedPointProduct(const FixedPoint& w, int64_t rows, int64_t in, int64_t expert)
      : Product(w.values, rows, in, expert), output_scales(w.scales), group(fixed_group_size(depth)) {
    block = has_short_blocks() ? std::gcd(short_block(), group) : group;
  }

  int64_t input_size() const { return rows * (depth + 2 * ceil_div(depth, group)); }
  const float* scales() const { return output_scales; }
  int64_t scale_at(int64_t k, int64_t row) const { return rows * depth + 2 * (k / group * rows + row); }

  template <class RowAt>
  void arrange(int64_t t, const RowAt& row_at, int16_t* inputs) const {
    const int64_t top = first_row(t), height = first_row(t + 1) - top;
    for (int64_t r = 0; r < height; ++r) {
      const float* row = padded_floats(row_at(top + r), in);
      for (int64_t first = 0; first < depth; first += group) {
        const int64_t end = std::min(first + group, depth), padded = round_up(end - first, 8);
        const float scale = fixed_scale(row + first, padded, kMaxInputNorm);
        std::memcpy(inputs + scale_at(first, top + r), &scale, sizeof scale);
        int16_t rounded[kMaxFixedGroup];
        round_to_fixed(row + first, padded, scale, rounded);
        for (int64_t begin = first; begin < end; begin += block) place(rounded + begin - first, begin, top, height, r, inputs);
      }
    }
  }

  const float* multiply(const int16_t* inputs, int64_t stripe, int64_t next_stripe) const {
    float* sums = zeroed_sums(rows * kStripe);
    // These hold the bits of one tile's integer sums. Only a lone tile has short blocks, and so keeps them between blocks.
    alignas(64) float totals[kMaxRows * kStripe];
    std::fill_n(totals, std::min<int64_t>(rows, kMaxRows) * kStripe, 0.0f);
    for_each_tile(inputs, stripe, next_stripe, [&](int64_t top, int64_t height, int64_t end, const auto& add_products) {
      add_products(totals);
      if (end % group && end < depth) return;
      const int16_t* input_scales = inputs + scale_at(end - 1, top);
      for (int64_t r = 0; r < height; ++r) {
        float scale;
        std::memcpy(&scale, input_scales + 2 * r, sizeof scale);
        for (int c = 0; c < kStripe; c += kLanes) {
          float *total = totals + r * kStripe + c, *sum = sums + (top + r) * kStripe + c;
          store(sum, fma_lanes(to_floats((Words)load(total)), broadcast(scale), load(sum)));
          store(total, Vec{});
        }
      }
    });
    return sums;
  }
};
