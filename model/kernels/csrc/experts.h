// These are the kernels of a mixture of experts. `Routing` in operands.py describes weights, experts, order and starts.
#pragma once
#include <numeric>

#include "kernel.h"
#include "lora.h"

namespace kernels {

// Writes the indices of the `count` highest logits to `chosen`, best first. A NaN ranks highest, so that it spreads to
// the row's result.
inline void choose_experts(const float* logits, int64_t num_experts, int64_t count, int64_t* chosen) {
  const auto key = [&](int64_t expert) { return std::isnan(logits[expert]) ? INFINITY : logits[expert]; };
  for (int64_t expert = 0; expert < num_experts; ++expert) {
    int64_t at = std::min(expert, count);
    for (; at > 0 && key(expert) > key(chosen[at - 1]); --at)
      if (at < count) chosen[at] = chosen[at - 1];
    if (at < count) chosen[at] = expert;
  }
}

inline float exp1(float x) { return exp8(_mm256_set1_ps(x))[0]; }

inline float sum_of_exponentials(const float* x, int64_t count, float highest) {
  __m256 sums = _mm256_setzero_ps();
  for (int64_t i = 0; i < count; i += 8) {
    const __m256i mask = first_lanes(count - i);
    sums += _mm256_and_ps(exp8(_mm256_maskload_ps(x + i, mask) - highest), _mm256_castsi256_ps(mask));
  }
  return sum8(sums);
}

void route(Pool& pool, const float* all_logits, const int64_t* positions, const float* scales, float* all_weights,
           int64_t* experts, int64_t* order, int64_t* starts, int64_t rows, int64_t stride, int64_t num_experts,
           int64_t per_token, int64_t renormalizes) {
  for_each_row(pool, rows, num_experts, [&](int64_t row) {
    const float* logits = all_logits + row * stride;
    float* weights = all_weights + row * per_token;
    int64_t* chosen = experts + row * per_token;
    choose_experts(logits, num_experts, per_token, chosen);
    const float highest = logits[chosen[0]];
    for (int64_t i = 0; i < per_token; ++i) weights[i] = exp1(logits[chosen[i]] - highest);
    const float total = renormalizes ? std::accumulate(weights, weights + per_token, 0.0f)
                                     : sum_of_exponentials(logits, num_experts, highest);
    for (int64_t i = 0; i < per_token; ++i) weights[i] = weights[i] / total * (scales ? scales[chosen[i]] : 1);
    if (positions[row] < 0) std::fill_n(chosen, per_token, num_experts);
  });

  // This counting sort fills each expert's range from its end, which leaves the range's start in `starts`.
  std::fill_n(starts, num_experts + 1, 0);
  for (int64_t pair = 0; pair < rows * per_token; ++pair) ++starts[experts[pair]];
  std::partial_sum(starts, starts + num_experts + 1, starts);
  for (int64_t pair = rows * per_token; pair-- > 0;) order[--starts[experts[pair]]] = pair;
}

// This is a row of `ExpertLoras.table` in operands.py.
struct ExpertLora {
  int64_t lora_rank;
  const void *a, *b;
  const float *scales, *factors;
};

// The pairs are taken in the order of their experts, so that those of one expert find its matrices in cache.
void add_expert_lora(Pool& pool, float* y, const float* x, const ExpertLora* table, const int64_t* bounds,
                     const int64_t* slots, const int64_t* experts, const int64_t* order, const int64_t* starts,
                     int64_t dtype, int64_t num_experts, int64_t per_token, int64_t pairs_per_row, int64_t in,
                     int64_t out, int64_t num_parts) {
  with_float_type(dtype, [&]<class T>(T*) {
    pool.run(starts[num_experts], [&](int64_t task) {
      const int64_t pair = order[task], expert = experts[pair], slot = slots[pair / per_token];
      if (slot < 0) return;
      const auto& [lora_rank, a, b, scales, factors] = table[slot];
      float* row = y + pair * out;
      for (int64_t part = 0; lora_rank && part < num_parts; ++part) {
        const int64_t entry = expert * num_parts + part, left = bounds[part];
        add_delta<1, T>({row + left, 0}, {x + pair / pairs_per_row * in, 0},
                        static_cast<const T*>(a) + entry * lora_rank * in,
                        {static_cast<const T*>(b) + expert * lora_rank * out + left, out}, scales[entry], lora_rank, in,
                        bounds[part + 1] - left);
      }
      if (factors) rescale_row(row, factors + 2 * expert * out, factors + (2 * expert + 1) * out, out);
    });
  });
}

void combine(Pool& pool, const float* y, const float* weights, const int64_t* experts, const float* shared,
             const float* shared_logits, int64_t logit_stride, float* totals, int64_t rows, int64_t width,
             int64_t num_experts, int64_t per_token) {
  for_each_row(pool, rows, width, [&](int64_t row) {
    float* total = totals + row * width;
    const auto add = [&](const float* values, float weight) {
      int64_t i = 0;
      for (; i + kLanes <= width; i += kLanes) store(total + i, load(total + i) + load(values + i) * weight);
      for (; i < width; ++i) total[i] += values[i] * weight;
    };
    std::fill_n(total, width, 0.0f);
    if (experts[row * per_token] == num_experts) return;
    for (int64_t pair = row * per_token; pair < (row + 1) * per_token; ++pair) add(y + pair * width, weights[pair]);
    if (shared) add(shared + row * width, 1 / (1 + exp1(-shared_logits[row * logit_stride])));
  });
}

}  // namespace kernels

EXPORT(route)
EXPORT(add_expert_lora)
EXPORT(combine)
