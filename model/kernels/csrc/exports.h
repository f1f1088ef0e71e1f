// The C interface that native.py calls. Activations are contiguous float32 rows.
#pragma once
#include "attention.h"
#include "matmul.h"

template <class Body>
void with_weight_type(int64_t dtype, const Body& body) {
  if (dtype == kInt8) body(static_cast<int8_t*>(nullptr));
  else with_float_type(dtype, body);
}

extern "C" {

Pool* pool_open(int64_t threads) { return new Pool(threads); }
void pool_close(Pool* pool) { delete pool; }
int64_t panel_width() { return kPanel; }
int64_t stripe_width() { return kStripe; }

void pack_weight(Pool* pool, const void* from, void* to, int64_t dtype, int64_t in, int64_t out) {
  with_weight_type(dtype, [&]<class W>(W*) { pack(*pool, static_cast<const W*>(from), static_cast<W*>(to), in, out); });
}

void linear(Pool* pool, const float* x, const void* w, const float* scales, float* y, int64_t dtype, int64_t rows,
            int64_t in, int64_t out) {
  with_weight_type(dtype, [&]<class W>(W*) { matmul(*pool, x, static_cast<const W*>(w), scales, y, rows, in, out); });
}

// a is [slot][max_rank][in] and b is [slot][max_rank][out]. A row whose slot is negative has no adapter.
void add_lora(Pool* pool, float* y, const float* x, const void* a, const void* b, const int64_t* ranks,
              const float* scales, const int64_t* slots, int64_t dtype, int64_t rows, int64_t in, int64_t out,
              int64_t y_stride, int64_t max_rank) {
  with_float_type(dtype, [&]<class T>(T*) {
    pool->run(rows, [&](int64_t row) {
      const int64_t slot = slots[row];
      if (slot < 0 || ranks[slot] == 0) return;
      const T* down = static_cast<const T*>(a) + slot * max_rank * in;
      const T* up = static_cast<const T*>(b) + slot * max_rank * out;
      std::vector<float> inner(ranks[slot]);
      for (int64_t j = 0; j < ranks[slot]; ++j) inner[j] = dot(x + row * in, down + j * in, in) * scales[slot];
      add_weighted_rows(y + row * y_stride, out, inner.data(), ranks[slot], [&](int64_t j) { return up + j * out; });
    });
  });
}

void rms_norm(Pool* pool, float* x, const float* addend, const float* weight, float* y, int64_t rows, int64_t width,
              double eps) {
  pool->run(rows, [&](int64_t row) {
    float* v = x + row * width;
    if (addend)
      for (int64_t i = 0; i < width; ++i) v[i] += addend[row * width + i];
    const float scale = 1.0f / std::sqrt(dot(v, v, width) / width + static_cast<float>(eps));
    for (int64_t i = 0; i < width; ++i) y[row * width + i] = v[i] * scale * weight[i];
  });
}

void silu_mul(Pool* pool, const float* gate_up, float* y, int64_t rows, int64_t width) {
  pool->run(rows, [&](int64_t row) {
    const float *gates = gate_up + 2 * row * width, *ups = gates + width;
    const auto gated = [](__m256 gate, __m256 up) { return gate / (1.0f + exp8(-gate)) * up; };
    for (int64_t i = 0; i < width; i += 8) {
      // A masked store is slow on AMD processors, so the tail is copied out instead.
      const __m256i live = first_lanes(width - i);
      const __m256 result = gated(_mm256_maskload_ps(gates + i, live), _mm256_maskload_ps(ups + i, live));
      if (i + 8 <= width) _mm256_storeu_ps(y + row * width + i, result);
      else std::memcpy(y + row * width + i, &result, (width - i) * sizeof(float));
    }
  });
}

void paged_attention(Pool* pool, float* qkv, void* cache, const float* rope, const int64_t* positions,
                     const int64_t* sequences, const int64_t* block_tables, float* out, int64_t dtype, int64_t rows,
                     int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t block_size, int64_t table_width,
                     int64_t window) {
  const AttentionShape shape{rows, heads, kv_heads, head_dim, block_size, table_width, window};
  with_float_type(dtype, [&]<class T>(T*) {
    attention(*pool, qkv, static_cast<T*>(cache), rope, positions, sequences, block_tables, out, shape);
  });
}
}
