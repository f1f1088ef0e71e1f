// This kernel applies RoPE, writes to the paged KV cache, and computes attention, for a flat batch of rows.
#pragma once
#include <vector>

#include "fp8_cache.h"
#include "kernel.h"

// These are the blocks of one sequence and one KV head.
template <class T>
struct Blocks {
  T* base;
  const int64_t* table;
  int64_t stride;
  int64_t spare_index = -1;  // A sibling reads the block at this index from its spare block.
  T* spare = nullptr;
  T* operator[](int64_t index) const { return index == spare_index ? spare : base + table[index] * stride; }
};

// A row of qkv is [heads + 2 kv_heads][head_dim], and its keys are rotated in place. rope is [position][cos, sin][pair].
// Each [block][kv_head] of the cache holds keys as [head_dim][block_size], then values as [block_size][head_dim].
// That makes the scores a weighted sum of rows, like the output.
struct Attention {
  float* qkv;
  const float *rope, *query_scales, *sinks;  // The last two may be null.
  const float* cache_scales;                 // Only an fp8 cache has these, as [kv_head][key, value].
  const int64_t *positions, *sequences, *block_tables;
  float* out;
  int64_t rows, row_stride, heads, kv_heads, d, pairs, rotary_dim, block_size, table_width, window;
  float scale;
  const int64_t* spans;  // This is [row][first, last], or null for a causal mask.
  void* spare_blocks;    // These are laid out like the cache. Only a batch with siblings needs them.

  static constexpr int kMaxQueries = 6;
  static constexpr int kPrefillQueries = kMaxRows;  // Where registers allow, a long run of queries takes taller tiles.
  static constexpr int64_t kRowsInTask = 4 * kMaxQueries;
  static constexpr int64_t kMaxWidened = 1 << 21;  // A thread's copy of an fp8 context has about this many elements at most.

  float* head_of(int64_t row, int64_t head) const { return qkv + row * row_stride + head * d; }

  template <class T>
  Blocks<T> blocks_of(T* cache, int64_t row, int64_t kv_head) const {
    const int64_t size = 2 * block_size * d;
    return {cache + kv_head * size, block_tables + std::max(sequences[row], ~sequences[row]) * table_width, kv_heads * size};
  }

  int64_t first_seen_by(int64_t row) const {
    if (spans) return spans[2 * row];
    return window ? std::max<int64_t>(0, positions[row] + 1 - window) : 0;
  }

  int64_t last_seen_by(int64_t row) const { return spans ? spans[2 * row + 1] : positions[row]; }

  void rotate(float* v, int64_t position) const {
    const int64_t half = rotary_dim / 2;
    const float *cos = rope + position * 2 * pairs, *sin = cos + pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = v[i], b = v[i + half];
      v[i] = a * cos[i] - b * sin[i];
      v[i + half] = b * cos[i] + a * sin[i];
    }
  }

  template <class T>
  void write(Blocks<T> blocks, int64_t row, int64_t kv_head) const {
    const int64_t position = positions[row], slot = position % block_size;
    float *key = head_of(row, heads + kv_head), *value = key + kv_heads * d;
    rotate(key, position);
    T* block = blocks[position / block_size];
    T* values = block + (block_size + slot) * d;
    if constexpr (std::is_same_v<T, e4m3>) {
      narrow_to_e4m3(key, d, cache_scales[2 * kv_head], block + slot, block_size);
      narrow_to_e4m3(value, d, cache_scales[2 * kv_head + 1], values, 1);
    } else {
      for (int64_t i = 0; i < d; ++i) narrow(key[i], block + i * block_size + slot);
      for (int64_t i = 0; i < d; ++i) narrow(value[i], values + i);
    }
  }

  // Turns a head's scores into unnormalized softmax weights, and returns their sum, which includes the sink's weight.
  // It clobbers up to 7 entries after the scores.
  float softmax_in_place(float* scores, int64_t count, int64_t head) const {
    std::fill_n(scores + count, 7, scores[0]);
    __m256 maxima = load8(scores), others = maxima, totals = _mm256_setzero_ps();  // Two chains hide the latency.
    for (int64_t j = 8; j < count; j += 8) std::swap(others, maxima = _mm256_max_ps(maxima, load8(scores + j)));
    const float max_score = max8(_mm256_max_ps(maxima, others));
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes) {  // The total has 8 lanes whatever the vectors' width.
      store(scores + j, exp_lanes((load(scores + j) - max_score) * scale));
      for (int lane = 0; lane < kLanes; lane += 8) totals += load8(scores + j + lane);
    }
    for (; j < count; j += 8) {
      const __m256 weights = exp8((load8(scores + j) - max_score) * scale);
      _mm256_storeu_ps(scores + j, weights);
      totals += _mm256_and_ps(weights, _mm256_castsi256_ps(first_lanes(count - j)));
    }
    return sum8(totals) + (sinks ? std::exp(sinks[head] - max_score * scale) : 0.0f);
  }

  // Calls add_weighted_rows on `count` rows of a block, each of `width` elements. An fp8 cache's are first widened, into
  // a buffer that stays in the L1 cache.
  template <int kRows, class T>
  static void add_cached_rows(Strided<float> out, Strided<const float> weights, T* rows, int64_t count, int64_t width,
                              const T* next_rows) {
    if constexpr (std::is_same_v<T, e4m3>) {
      f16* widened = widening_buffer(count * width);
      widen_to_f16(rows, count * width, widened, next_rows);
      add_cached_rows<kRows>(out, weights, widened, count, width, widened);
    } else {
      add_weighted_rows<kRows>(out, weights, Strided{rows, width}, count, width, next_rows);
    }
  }

  // Computes attention for `count` queries of one sequence, which share each key and value that they load. Queries are
  // numbered by row, then by head within the group. Each one's sums still run over its own positions, in their order.
  template <int kCount = kMaxQueries, class T>
  void attend(Blocks<T> blocks, int64_t count, int64_t first, int64_t kv_head) const {
    if constexpr (kCount > 1 && kCount <= kMaxQueries)
      if (count < kCount) return attend<kCount - 1>(blocks, count, first, kv_head);
    const int64_t group = heads / kv_heads, half_block = block_size * d;
    const auto head_at = [&](int q) { return kv_head * group + (first + q) % group; };
    int64_t begins[kCount], ends[kCount];
    for (int q = 0; q < kCount; ++q) {
      ends[q] = last_seen_by((first + q) / group) + 1;
      begins[q] = first_seen_by((first + q) / group);
    }
    const int64_t first_block = std::ranges::min(begins) / block_size, origin = first_block * block_size;
    const int64_t end_block = ceil_div(std::ranges::max(ends), block_size), span = end_block * block_size - origin + 8;

    static thread_local std::vector<float> buffer;
    buffer.assign(kCount * (2 * d + span), 0.0f);
    float *queries = buffer.data(), *sums = queries + kCount * d, *scores = sums + kCount * d;
    for (int q = 0; q < kCount; ++q) {
      std::copy_n(head_of((first + q) / group, head_at(q)), d, queries + q * d);
      const int64_t position = positions[(first + q) / group];
      rotate(queries + q * d, position);
      if (query_scales)
        for (int64_t i = 0; i < d; ++i) queries[q * d + i] *= query_scales[position];
    }
    if (cache_scales)
      for (int64_t i = 0; i < kCount * d; ++i) queries[i] *= kE4m3PerF16 * cache_scales[2 * kv_head];

    // Blocks are scattered, so the hardware cannot predict the next one and it is prefetched here. The last block of
    // keys prefetches the first block of values. An fp8 cache looks further, to have as many bytes on their way.
    constexpr int kAhead = sizeof(T) == 1 ? 3 : 1;
    const auto next_after = [&](int64_t index, int64_t offset) {
      if (index + kAhead < end_block) return blocks[index + kAhead] + offset;
      return blocks[std::min(first_block + index + kAhead - end_block, end_block - 1)] + half_block;
    };
    for (int64_t index = first_block; index < end_block; ++index)
      add_cached_rows<kCount>({scores + index * block_size - origin, span}, {queries, d}, blocks[index], d, block_size,
                              next_after(index, 0));

    float totals[kCount];
    for (int q = 0; q < kCount; ++q)
      totals[q] = softmax_in_place(scores + q * span + begins[q] - origin, ends[q] - begins[q], head_at(q));

    const auto add_values = [&]<int kRows>(int q, int64_t from, int64_t to) {
      for (int64_t index = from / block_size; from < to; from = ++index * block_size) {
        T* values = blocks[index] + half_block + (from - index * block_size) * d;
        add_cached_rows<kRows>({sums + q * d, d}, {scores + q * span + from - origin, span}, values,
                               std::min(to, (index + 1) * block_size) - from, d, next_after(index, half_block));
      }
    };
    // Positions that all the queries see are added for all at once. Those before and after are added for each alone.
    const int64_t shared_begin = std::ranges::max(begins), shared_end = std::max(shared_begin, std::ranges::min(ends));
    for (int q = 0; q < kCount; ++q) add_values.template operator()<1>(q, begins[q], std::min(ends[q], shared_begin));
    add_values.template operator()<kCount>(0, shared_begin, shared_end);
    for (int q = 0; q < kCount; ++q) {
      add_values.template operator()<1>(q, shared_end, ends[q]);
      if (cache_scales) totals[q] /= kE4m3PerF16 * cache_scales[2 * kv_head + 1];
      float* result = out + ((first + q) / group * heads + head_at(q)) * d;
      for (int64_t i = 0; i < d; ++i) result[i] = sums[q * d + i] / totals[q];
    }
  }

  // Returns a copy in f16 of the blocks that these rows of one sequence see. It is valid until the next widening.
  Blocks<f16> widened_copy(Blocks<e4m3> blocks, int64_t top, int64_t bottom) const {
    const int64_t first = first_seen_by(top) / block_size, last = last_seen_by(bottom - 1) / block_size;
    const int64_t size = 2 * block_size * d;
    static thread_local std::vector<int64_t> table;
    table.resize(last + 1);
    const Blocks<f16> copy{widening_buffer((last + 1 - first) * size), table.data(), size};
    for (int64_t index = first; index <= last; ++index) {
      table[index] = index - first;
      widen_to_f16(blocks[index], size, copy[index], blocks[std::min(index + 1, last)]);
    }
    return copy;
  }

  // Computes attention for consecutive rows of one sequence. If they need several passes over an fp8 context that is
  // short enough, it is widened once for them all, which changes no bit.
  template <class T>
  void attend_rows(Blocks<T> blocks, int64_t top, int64_t bottom, int64_t kv_head) const {
    const int64_t group = heads / kv_heads;
    if constexpr (std::is_same_v<T, e4m3>) {
      const int64_t context = last_seen_by(bottom - 1) - first_seen_by(top);
      if ((bottom - top) * group > 2 * kMaxQueries && 2 * context * d < kMaxWidened)
        return attend_rows(widened_copy(blocks, top, bottom), top, bottom, kv_head);
    }
    int64_t first = top * group;
    for (; first + kPrefillQueries <= bottom * group; first += kPrefillQueries)
      attend<kPrefillQueries>(blocks, kPrefillQueries, first, kv_head);
    for (; first < bottom * group; first += kMaxQueries)
      attend(blocks, std::min<int64_t>(kMaxQueries, bottom * group - first), first, kv_head);
  }

  // Computes attention for a sibling, as `Rows` in operands.py describes it. The other rows must have been written.
  template <class T>
  void attend_sibling(T* cache, int64_t row, int64_t kv_head) const {
    Blocks<T> blocks = blocks_of(cache, row, kv_head);
    const int64_t index = positions[row] / block_size;
    blocks.spare = static_cast<T*>(spare_blocks) + (rows - 1 - row) * blocks.stride + (blocks.base - cache);
    std::copy_n(blocks[index], 2 * block_size * d, blocks.spare);
    blocks.spare_index = index;
    write(blocks, row, kv_head);
    attend_rows(blocks, row, row + 1, kv_head);
  }

  template <class T>
  void run(Pool& pool, T* cache, bool writes_cache) const {
    // In a large step, a task over an fp8 cache takes more rows if few heads share the work of widening it.
    const bool takes_more = cache_scales && heads > 0 && rows >= 8 * kRowsInTask;
    const int64_t rows_in_task = kRowsInTask * (takes_more ? ceil_div(4, heads / kv_heads) : 1);
    const int64_t row_chunks = ceil_div(rows, rows_in_task);
    const auto for_each_row_chunk = [&](const auto& body) {
      pool.run(kv_heads * row_chunks, [&](int64_t task) {
        const int64_t top = task % row_chunks * rows_in_task;
        body(task / row_chunks, top, std::min(rows, top + rows_in_task));
      });
    };
    if (writes_cache)
      for_each_row_chunk([&](int64_t kv_head, int64_t top, int64_t bottom) {
        for (int64_t row = top; row < bottom && sequences[row] >= 0; ++row) write(blocks_of(cache, row, kv_head), row, kv_head);
      });
    if (heads == 0) return;
    for_each_row_chunk([&](int64_t kv_head, int64_t top, int64_t bottom) {
      for (int64_t end = top; top < bottom && sequences[top] >= 0; top = end) {
        while (end < bottom && sequences[end] == sequences[top]) ++end;
        attend_rows(blocks_of(cache, top, kv_head), top, end, kv_head);
      }
      for (; top < bottom; ++top) attend_sibling(cache, top, kv_head);
    });
  }
};

namespace kernels {

// A scale of 0 stands for 1 / sqrt(head_dim).
void paged_attention(Pool& pool, float* qkv, void* cache, const float* rope, const float* query_scales,
                     const float* sinks, const float* cache_scales, const int64_t* positions, const int64_t* sequences,
                     const int64_t* block_tables, float* out, int64_t dtype, int64_t rows, int64_t row_stride,
                     int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t pairs, int64_t rotary_dim,
                     int64_t block_size, int64_t table_width, int64_t window, int64_t writes_cache, double given_scale,
                     const int64_t* spans, void* spare_blocks) {
  const float scale = given_scale ? given_scale : 1.0f / std::sqrt(static_cast<float>(head_dim));
  const Attention attention{qkv, rope, query_scales, sinks, cache_scales, positions, sequences, block_tables, out, rows,
                            row_stride, heads, kv_heads, head_dim, pairs, rotary_dim, block_size, table_width, window, scale,
                            spans, spare_blocks};
  if (dtype == kFloat8) attention.run(pool, static_cast<e4m3*>(cache), writes_cache);
  else with_float_type(dtype, [&]<class T>(T*) { attention.run(pool, static_cast<T*>(cache), writes_cache); });
}

}  // namespace kernels

EXPORT(paged_attention)
