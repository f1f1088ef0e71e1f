// Rotary positions, the write to the paged cache, and causal attention, for a flat batch of rows.
#pragma once
#include <vector>

#include "numbers.h"
#include "pool.h"

struct AttentionShape {
  int64_t rows, heads, kv_heads, head_dim, block_size, table_width, window;
};

// qkv is [rows][heads + 2 kv_heads][head_dim] and is rotated in place. rope is [position][cos, sin][head_dim / 2].
// cache is [block][kv_head][key, value][block_size][head_dim].
template <class T>
void attention(Pool& pool, float* qkv, T* cache, const float* rope, const int64_t* positions, const int64_t* sequences,
               const int64_t* block_tables, float* out, const AttentionShape& s) {
  const int64_t d = s.head_dim, half = d / 2, row_size = (s.heads + 2 * s.kv_heads) * d;
  const int64_t to_value = s.block_size * d, group = s.heads / s.kv_heads;
  const auto block_of = [&](int64_t row, int64_t kv_head, int64_t index) {
    return cache + (block_tables[sequences[row] * s.table_width + index] * s.kv_heads + kv_head) * 2 * to_value;
  };

  pool.run(s.rows, [&](int64_t row) {
    const int64_t position = positions[row];
    const float *cos = rope + position * d, *sin = cos + half;
    for (int64_t head = 0; head < s.heads + s.kv_heads; ++head) {
      float* v = qkv + row * row_size + head * d;
      for (int64_t i = 0; i < half; ++i) {
        const float a = v[i], b = v[i + half];
        v[i] = a * cos[i] - b * sin[i];
        v[i + half] = b * cos[i] + a * sin[i];
      }
    }
    for (int64_t head = 0; head < s.kv_heads; ++head) {
      const float *key = qkv + row * row_size + (s.heads + head) * d, *value = key + s.kv_heads * d;
      T* slot = block_of(row, head, position / s.block_size) + position % s.block_size * d;
      for (int64_t i = 0; i < d; ++i) narrow(key[i], slot + i);
      for (int64_t i = 0; i < d; ++i) narrow(value[i], slot + to_value + i);
    }
  });

  // A task is one key/value head for a few neighbouring rows, which mostly read the same keys.
  constexpr int64_t kRowsInTask = 16;
  const int64_t bands = ceil_div(s.rows, kRowsInTask);
  const float scale = 1.0f / std::sqrt(static_cast<float>(d));
  pool.run(s.kv_heads * bands, [&](int64_t task) {
    static thread_local std::vector<const T*> key_buffer;
    static thread_local std::vector<float> score_buffer;
    const int64_t kv_head = task / bands, top = task % bands * kRowsInTask;
    for (int64_t row = top; row < std::min(s.rows, top + kRowsInTask); ++row) {
      const int64_t end = positions[row] + 1, begin = s.window ? std::max<int64_t>(0, end - s.window) : 0;
      const int64_t count = end - begin;
      key_buffer.resize(count);
      score_buffer.resize(count + 8);
      const T** keys = key_buffer.data();
      float* scores = score_buffer.data();
      for (int64_t index = begin / s.block_size, at = begin; at < end; ++index) {
        const T* block = block_of(row, kv_head, index);
        for (const int64_t first = index * s.block_size; at < std::min(end, first + s.block_size); ++at)
          keys[at - begin] = block + (at - first) * d;
      }
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const float* query = qkv + row * row_size + head * d;
        float peak = -INFINITY;
        for (int64_t j = 0; j < count; ++j) {
          // Blocks lie scattered, so the processor cannot guess the next one.
          const T* ahead = keys[std::min(j + 16, count - 1)];
          for (int64_t i = 0; i < d; i += 64 / sizeof(T)) {
            __builtin_prefetch(ahead + i);
            __builtin_prefetch(ahead + to_value + i);
          }
          scores[j] = dot(query, keys[j], d) * scale;
          peak = std::max(peak, scores[j]);
        }
        __m256 totals = _mm256_setzero_ps();
        for (int64_t j = 0; j < count; j += 8) {
          const __m256 live = _mm256_castsi256_ps(first_lanes(count - j));
          const __m256 weights = _mm256_and_ps(exp8(load8(scores + j) - peak), live);
          _mm256_storeu_ps(scores + j, weights);
          totals += weights;
        }
        float* result = out + (row * s.heads + head) * d;
        std::fill_n(result, d, 0.0f);
        add_weighted_rows(result, d, scores, count, [&](int64_t j) { return keys[j] + to_value; });
        const float total = sum8(totals);
        for (int64_t i = 0; i < d; ++i) result[i] /= total;
      }
    }
  });
}
