// This is the C interface that library.py calls. reference.py documents each kernel. Activations are dense float32.
//
// Each kernel takes its arguments as an array of 8-byte words, so that a list of calls is data that can be replayed.
#pragma once
#include <utility>

#include "all_reduce.h"
#include "attention.h"
#include "choose.h"
#include "matmul.h"

namespace kernels {

template <class Body>
void with_weight_type(int64_t dtype, const Body& body) {
  if (dtype == kInt8) body(static_cast<int8_t*>(nullptr));
  else with_float_type(dtype, body);
}

// Calls body for each row. Short rows share a task, because waking another thread for them costs more than it saves.
template <class Body>
void for_each_row(Pool& pool, int64_t rows, int64_t width, const Body& body) {
  const int64_t rows_per_task = ceil_div(8192, width);
  pool.run(ceil_div(rows, rows_per_task), [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) body(row);
  });
}

void pack_weight(Pool& pool, const void* from, void* to, int64_t dtype, int64_t in, int64_t first, int64_t count) {
  with_weight_type(dtype, [&]<class W>(W*) {
    pack(pool, static_cast<const W*>(from), static_cast<W*>(to), in, first, count);
  });
}

void linear(Pool& pool, const float* x, const void* w, const float* scales, const float* bias, float* y, int64_t dtype,
            int64_t rows, int64_t in, int64_t out) {
  with_weight_type(dtype, [&]<class W>(W*) {
    matmul(pool, x, static_cast<const W*>(w), scales, bias, y, rows, in, out);
  });
}

// a is [slot][max_rank][in] and b is [slot][max_rank][out]. A row whose slot is negative has no adapter.
void add_lora(Pool& pool, float* y, const float* x, const void* a, const void* b, const int64_t* ranks,
              const float* scales, const int64_t* slots, int64_t dtype, int64_t rows, int64_t in, int64_t out,
              int64_t y_stride, int64_t max_rank) {
  with_float_type(dtype, [&]<class T>(T*) {
    pool.run(rows, [&](int64_t row) {
      const int64_t slot = slots[row];
      if (slot < 0 || ranks[slot] == 0) return;
      const T* down = static_cast<const T*>(a) + slot * max_rank * in;
      const T* up = static_cast<const T*>(b) + slot * max_rank * out;
      static thread_local std::vector<float> inner;
      inner.resize(ranks[slot]);
      for (int64_t j = 0; j < ranks[slot]; ++j) inner[j] = dot(x + row * in, down + j * in, in) * scales[slot];
      add_weighted_rows<1>({y + row * y_stride, 0}, {inner.data(), 0}, Strided{up, out}, ranks[slot], out, up + 256);
    });
  });
}

// factors is [slot][2][width]: the gains, then the shifts.
void rescale(Pool& pool, float* y, const float* factors, const int64_t* slots, int64_t rows, int64_t y_stride,
             int64_t width) {
  for_each_row(pool, rows, width, [&](int64_t row) {
    if (slots[row] < 0) return;
    const float *gains = factors + 2 * slots[row] * width, *shifts = gains + width;
    float* v = y + row * y_stride;
    for (int64_t i = 0; i < width; ++i) v[i] = v[i] * gains[i] + shifts[i];
  });
}

inline void normalize(const float* x, const float* weight, float* y, int64_t width, float eps) {
  const float scale = 1.0f / std::sqrt(dot(x, x, width) / width + eps);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * scale * weight[i];
}

void rms_norm(Pool& pool, float* x, const float* addend, const float* weight, float* y, int64_t rows, int64_t width,
              double eps) {
  for_each_row(pool, rows, width, [&](int64_t row) {
    float* v = x + row * width;
    if (addend)
      for (int64_t i = 0; i < width; ++i) v[i] += addend[row * width + i];
    normalize(v, weight, y + row * width, width, eps);
  });
}

// weights is [heads][head_dim], for the first heads of each row.
void norm_heads(Pool& pool, float* x, const float* weights, int64_t rows, int64_t width, int64_t heads,
                int64_t head_dim, double eps) {
  for_each_row(pool, rows, width, [&](int64_t row) {
    float* v = x + row * width;
    for (int64_t at = 0; at < heads * head_dim; at += head_dim) normalize(v + at, weights + at, v + at, head_dim, eps);
  });
}

void silu_mul(Pool& pool, const float* gate_up, float* y, int64_t rows, int64_t width) {
  for_each_row(pool, rows, width, [&](int64_t row) {
    const float *gates = gate_up + 2 * row * width, *ups = gates + width;
    const auto gated = [](__m256 gate, __m256 up) { return gate / (1.0f + exp8(-gate)) * up; };
    for (int64_t i = 0; i < width; i += 8) {
      // A masked store is slow on AMD processors, so the tail is copied out instead.
      const __m256i mask = first_lanes(width - i);
      const __m256 result = gated(_mm256_maskload_ps(gates + i, mask), _mm256_maskload_ps(ups + i, mask));
      if (i + 8 <= width) _mm256_storeu_ps(y + row * width + i, result);
      else std::memcpy(y + row * width + i, &result, (width - i) * sizeof(float));
    }
  });
}

void paged_attention(Pool& pool, float* qkv, void* cache, const float* rope, const int64_t* positions,
                     const int64_t* sequences, const int64_t* block_tables, float* out, int64_t dtype, int64_t rows,
                     int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t block_size, int64_t table_width,
                     int64_t window) {
  with_float_type(dtype, [&]<class T>(T*) {
    Attention<T>{qkv,  static_cast<T*>(cache), rope, positions, sequences, block_tables, out,
                 rows, heads, kv_heads, head_dim, block_size, table_width, window}.run(pool);
  });
}

// keys is [row][2]. A row whose key is negative gets no noise.
void choose(Pool& pool, const float* scores, const int64_t* keys, Choice* choices, int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    choices[row] = choose_in_row(scores + row * width, width, keys[2 * row] < 0 ? nullptr : keys + 2 * row);
  });
}

void all_reduce(Pool&, SharedReduce* shared, float* x, int64_t count, int64_t rank, int64_t size, int64_t slot_size,
                double timeout_s) {
  shared->all_reduce(x, count, rank, size, slot_size, timeout_s);
}

// Repeats the calls on a tape, which holds for each the kernel's address, its number of arguments, and the arguments.
void replay(Pool& pool, const uint64_t* tape, int64_t length) {
  for (const uint64_t* end = tape + length; tape < end; tape += 2 + tape[1])
    std::bit_cast<void (*)(Pool*, const uint64_t*)>(tape[0])(&pool, tape + 2);
}

// Unpacks the words into the kernel's typed arguments, and calls it.
template <class... Arguments>
void call(void (*kernel)(Pool&, Arguments...), Pool* pool, const uint64_t* words) {
  [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    kernel(*pool, std::bit_cast<Arguments>(words[kAt])...);
  }(std::index_sequence_for<Arguments...>{});
}

}  // namespace kernels

extern "C" {

Pool* pool_open(int64_t threads) { return new Pool(threads); }
void pool_close(Pool* pool) { delete pool; }
int64_t panel_width() { return kPanel; }
int64_t stripe_width() { return kStripe; }

#define EXPORT(name) \
  void name(Pool* pool, const uint64_t* words) { kernels::call(kernels::name, pool, words); }
EXPORT(pack_weight)
EXPORT(linear)
EXPORT(add_lora)
EXPORT(rescale)
EXPORT(rms_norm)
EXPORT(norm_heads)
EXPORT(silu_mul)
EXPORT(paged_attention)
EXPORT(choose)
EXPORT(all_reduce)
EXPORT(replay)
}
