// These kernels share a matmul between the threads, for one matrix or for a stack of experts, plain or quantized.
//
// A product type, such as Product, does the arithmetic for one stripe of kWidth outputs at a time.
#pragma once
#include <atomic>
#include <vector>

#include "fixed_point.h"
#include "kernel.h"
#include "matmul.h"
#include "quantized.h"

namespace kernels {

// Turns one row of a stripe's sums into outputs. Their scales and biases, either of which may be null, start at `first`.
inline void finish_row(const float* sums, const float* scales, const float* bias, int64_t first, int64_t width, float* y) {
  for (int64_t c = 0; c < width; ++c) y[c] = sums[c] * (scales ? scales[first + c] : 1) + (bias ? bias[first + c] : 0);
}

// Returns this thread's buffer for arranged inputs.
template <class T>
T* input_buffer(size_t size) {
  static thread_local std::vector<T> buffer;
  buffer.resize(std::max(buffer.size(), size));
  return buffer.data();
}

struct Dense {
  const float *x, *bias;
  float* y;
  int64_t rows, in, out;

  template <class P, class Weights>
  void multiply(Pool& pool, const Weights& w) const {
    const P product(w, rows, in, 0);
    auto* inputs = input_buffer<typename P::Buffer>(product.input_size());
    pool.run(product.tiles, [&](int64_t t) { product.arrange(t, [&](int64_t r) { return x + r * in; }, inputs); });
    pool.run(ceil_div(out, P::kWidth), [&](int64_t stripe) {
      const float* sums = product.multiply(inputs, stripe, stripe + product.lookahead(stripe));
      const int64_t left = stripe * P::kWidth, width = std::min<int64_t>(P::kWidth, out - left);
      for (int64_t r = 0; r < rows; ++r)
        finish_row(sums + r * P::kWidth, product.scales(), bias, left, width, y + r * out + left);
    });
  }
};

// `Routing` in operands.py describes order and starts. The experts' weights follow one another.
struct Grouped {
  const float *x, *bias;
  float* y;
  const int64_t *order, *starts;
  int64_t num_experts, pairs_per_row, in, out;
  static inline std::atomic<int64_t> num_calls;

  // A task is one stripe of one expert that has pairs. A thread's tasks are consecutive, so it arranges an expert's
  // inputs once, in a buffer of its own that stays in cache.
  template <class P, class Weights>
  void multiply(Pool& pool, const Weights& w) const {
    const int64_t call = ++num_calls, stripes = ceil_div(out, P::kWidth);
    std::vector<int64_t> used;
    for (int64_t expert = 0; expert < num_experts; ++expert)
      if (starts[expert + 1] > starts[expert]) used.push_back(expert);
    const int64_t num_tasks = used.size() * stripes;
    const auto stripe_of = [&](int64_t task) { return used[task / stripes] * stripes + task % stripes; };

    pool.run(num_tasks, [&](int64_t task) {
      const int64_t expert = used[task / stripes], *pairs = order + starts[expert];
      const P product(w, starts[expert + 1] - starts[expert], in, expert);
      auto* inputs = input_buffer<typename P::Buffer>(product.input_size());
      static thread_local std::pair<int64_t, int64_t> arranged_for;
      if (arranged_for != std::pair(call, expert)) {
        arranged_for = {call, expert};
        for (int64_t t = 0; t < product.tiles; ++t)
          product.arrange(t, [&](int64_t r) { return x + pairs[r] / pairs_per_row * in; }, inputs);
      }
      const int64_t later_task = std::min(task + product.lookahead(stripe_of(task)), num_tasks - 1);
      const float* sums = product.multiply(inputs, stripe_of(task), stripe_of(later_task));
      const int64_t left = task % stripes * P::kWidth, width = std::min<int64_t>(P::kWidth, out - left);
      for (int64_t r = 0; r < product.rows; ++r)
        finish_row(sums + r * P::kWidth, product.scales(), bias, expert * out + left, width, y + pairs[r] * out + left);
    });
  }
};

// Weights that have scales are in fixed point. Others are in bf16 only where the processor multiplies that type.
template <class Job>
void plain(Pool& pool, Job job, const void* w, const float* scales, int64_t dtype) {
  if (scales) job.template multiply<FixedPointProduct>(pool, FixedPoint{static_cast<const int16_t*>(w), scales});
  else if (dtype == kFloat16) job.template multiply<Product<f16>>(pool, static_cast<const f16*>(w));
  else if (dtype == kFloat32) job.template multiply<Product<float>>(pool, static_cast<const float*>(w));
  else if constexpr (kHasBfloat16) job.template multiply<Product<bf16, bf16>>(pool, static_cast<const bf16*>(w));
}

// Multiplies in the first of two arithmetics if `is_first` is true, and otherwise in the second.
template <class First, class Second, class Job>
void multiply_in(bool is_first, Pool& pool, const Job& job, const Quantized& w) {
  if (is_first) job.template multiply<QuantizedProduct<First>>(pool, w);
  else job.template multiply<QuantizedProduct<Second>>(pool, w);
}

template <class Job>
void quantized(Pool& pool, Job job, Quantized w) {
  if (w.rounds_inputs) multiply_in<Int8InIntegers, Int4InIntegers>(w.encoding == kInt8, pool, job, w);
  else if (w.encoding == kInt8) multiply_in<Int8InBfloat16, Int8InFloats>(w.in_bfloat16, pool, job, w);
  else if (w.encoding == kFp8) multiply_in<Fp8InBfloat16, Fp8InFloats>(w.in_bfloat16, pool, job, w);
  else multiply_in<TableInBfloat16, TableInFloats>(w.in_bfloat16, pool, job, w);
}

constexpr auto linear = plain<Dense>;
constexpr auto expert_linear = plain<Grouped>;
constexpr auto quantized_linear = quantized<Dense>;
constexpr auto quantized_expert_linear = quantized<Grouped>;

void pack_weight(Pool& pool, const void* from, void* to, int64_t dtype, int64_t in, int64_t first, int64_t count) {
  with_float_type(dtype, [&]<class W>(W*) {
    const auto rows_at = [&](int64_t top, int64_t) { return static_cast<const W*>(from) + top * in; };
    pack(pool, rows_at, static_cast<W*>(to), in, first, count);
  });
}

void pack_fixed_point(Pool& pool, const bf16* from, int16_t* to, float* scales, int64_t in, int64_t first, int64_t count) {
  const auto rows_at = [&](int64_t top, int64_t height) {
    static thread_local std::vector<int16_t> rows;
    rows.resize(height * in + 8);
    for (int64_t r = 0; r < height; ++r) scales[first + top + r] = fix_weights(from + (top + r) * in, in, &rows[r * in]);
    return rows.data();
  };
  pack(pool, rows_at, to, in, first, count);
}

// This joins the results of matrices that share an input but not a format.
void copy_rows(Pool& pool, const float* from, float* to, int64_t rows, int64_t width, int64_t to_stride) {
  for_each_row(pool, rows, width, [&](int64_t row) { std::copy_n(from + row * width, width, to + row * to_stride); });
}

}  // namespace kernels

EXPORT(linear)
EXPORT(expert_linear)
EXPORT(quantized_linear)
EXPORT(quantized_expert_linear)
EXPORT(pack_weight)
EXPORT(pack_fixed_point)
EXPORT(copy_rows)
