// A ScoreRow is one row of logits with a summary, by which the sampler's later passes skip most of the row.
#pragma once
#include <cstring>
#include <vector>

#include "numbers.h"

// Returns a bit for each lane in which a >= b.
inline unsigned lanes_at_least(Vec a, Vec b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#else
  const Ints comparison = a >= b;
  __m256 parts[kLanes / 8];
  std::memcpy(parts, &comparison, sizeof parts);
  unsigned lanes = 0;
  for (int i = 0; i < kLanes / 8; ++i) lanes |= _mm256_movemask_ps(parts[i]) << 8 * i;
  return lanes;
#endif
}

template <class Body>
inline void for_each_lane(unsigned lanes, const Body& body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// Calls body(vector, index of its first lane) from begin to end. The last vector is padded with -inf.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(const float* values, int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(load(values + begin), begin);
  if (begin == end) return;
  float last[kLanes];
  for (int j = 0; j < kLanes; ++j) last[j] = begin + j < end ? values[begin + j] : -INFINITY;
  body(load(last), begin);
}

// A thread may have one at a time, since they share their buffer.
class ScoreRow {
 public:
  static constexpr int64_t kBlock = 32 * kLanes;

  const float* const scores;
  const int64_t width;
  float peak;  // The peak is infinity if the row has a NaN.
  std::vector<float>& maxima = buffer();  // Each block has a vector here, with the maximum of each of its lanes.

  ScoreRow(const float* scores, int64_t width) : scores(scores), width(width) {
    maxima.resize(ceil_div(width, kBlock) * kLanes);
    Vec highest = broadcast(-INFINITY);
    unsigned numbers = (1u << kLanes) - 1;
    for (int64_t begin = 0; begin < width; begin += kBlock) {
      Vec block = broadcast(-INFINITY);
      for_each_vector(scores, begin, std::min(width, begin + kBlock), [&](Vec v, int64_t) {
        block = max_lanes(block, v);
        numbers &= lanes_at_least(v, v);
      });
      store(maxima.data() + begin / kBlock * kLanes, block);
      highest = max_lanes(highest, block);
    }
    peak = std::popcount(numbers) < kLanes ? INFINITY : -INFINITY;
    for (int j = 0; j < kLanes; ++j) peak = std::max(peak, float{highest[j]});
  }

  // Calls body(begin, end) for each block that has a score of at least `floor`.
  template <class Body>
  void for_each_block_reaching(float floor, const Body& body) const {
    for (int64_t begin = 0; begin < width; begin += kBlock) {
      if (lanes_at_least(load(maxima.data() + begin / kBlock * kLanes), broadcast(floor)))
        body(begin, std::min(width, begin + kBlock));
    }
  }

  // Calls body as for_each_vector does, in those blocks.
  template <class Body>
  [[gnu::flatten]] void for_each_vector_near(float floor, const Body& body) const {
    for_each_block_reaching(floor, [&](int64_t begin, int64_t end) { for_each_vector(scores, begin, end, body); });
  }

 private:
  static std::vector<float>& buffer() {
    static thread_local std::vector<float> values;
    return values;
  }
};
