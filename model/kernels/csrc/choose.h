// This kernel samples a token: the argmax of a row's scores plus the Gumbel noise that noise.py defines.
#pragma once
#include "kernel.h"
#include "score_row.h"

struct Choice {
  int64_t token_id;   // The id is -1 if the row has a NaN, has overflowed, or allows no token.
  float probability;  // The probability is approximate, and comes from the softmax of the scores plus the noise.
  float score;        // The score includes the noise.
};

inline Words mix32(Words words) {
  words = (words ^ (words >> 16)) * 0x85EBCA6B;
  words = (words ^ (words >> 13)) * 0xC2B2AE35;
  return words ^ (words >> 16);
}

inline float sum_of_lanes(Vec v) {
  float sum = 0;
  for (int j = 0; j < kLanes; ++j) sum += v[j];
  return sum;
}

inline Choice choose_greedily(const ScoreRow& row, int64_t first_id) {
  constexpr float kMaxDeficit = 14;  // A token this far below the peak hardly counts in the softmax.
  int64_t winner = row.width;
  row.for_each_block_reaching(row.peak, [&](int64_t begin, int64_t end) {
    if (winner == row.width) winner = std::find(row.scores + begin, row.scores + end, row.peak) - row.scores;
  });
  Vec total{};
  const float floor = row.peak - kMaxDeficit;
  row.for_each_vector_near(floor, [&](Vec v, int64_t) {
    if (lanes_at_least(v, broadcast(floor))) total += exp_lanes(v - row.peak);
  });
  return {first_id + winner, 1 / sum_of_lanes(total), row.peak};
}

// The exact noise takes two float64 logarithms. So each token first gets an upper estimate of its term in the softmax,
// and only one whose term comes near the best so far gets its exact noise.
inline Choice choose_with_noise(const ScoreRow& row, int64_t first_id, uint32_t first_key, uint32_t second_key) {
  constexpr float kLowestNoise = -3.2f;
  constexpr float kMaxDeficit = 32;  // The noise is below 23, so it cannot lift a token from this far below the peak.
  const float peak = row.peak;
  // Huge scores round their noise away, so their terms say nothing of which ties.
  const float near_share = std::abs(peak) < 0x1p20f ? 1.0f / 64 : 0.0f;
  float bar = near_share * std::exp(kLowestNoise);
  Words lane_ids;
  for (int j = 0; j < kLanes; ++j) lane_ids[j] = first_id + j;

  Choice best{-1, 0, -INFINITY};
  double exact_total = 0;
  Vec estimated_total{};
  row.for_each_vector_near(peak - kMaxDeficit, [&](Vec v, int64_t index) {
    if (!lanes_at_least(v, broadcast(peak - kMaxDeficit))) return;
    const Words words = mix32(mix32((lane_ids + uint32_t(index)) ^ first_key) ^ second_key);
    // With c = 1 - uniform, exp(noise) is 1 / -log(1 - c). The Padé approximant of that is never below it.
    const Vec c = (to_floats(~words >> 1) + 0.25f) * 0x1p-31f;
    const Vec terms = exp_lanes(v - peak) * (6.0f - 4.0f * c) / (c * (6.0f - c));
    const unsigned near = lanes_at_least(terms, broadcast(bar));
    if (!near) {
      estimated_total += terms;
      return;
    }
    estimated_total += terms >= bar ? Vec{} : terms;
    for_each_lane(near, [&](int j) {
      const float score = v[j] + static_cast<float>(-std::log(-std::log((words[j] + 0.5) / 0x1p32)));
      const float term = std::exp(score - peak);
      exact_total += term;
      if (score <= best.score) return;
      best = {first_id + index + j, term, score};
      bar = std::max(bar, near_share * term);
    });
  });
  best.probability /= exact_total + sum_of_lanes(estimated_total);
  return best;
}

namespace kernels {

// keys is [row][2]. A row whose key is negative gets no noise. The first column's token is first_id.
void choose(Pool& pool, const float* scores, const int64_t* keys, Choice* choices, int64_t rows, int64_t width,
            int64_t first_id) {
  pool.run(rows, [&](int64_t index) {
    const ScoreRow row(scores + index * width, width);
    const int64_t* key = keys + 2 * index;
    if (!std::isfinite(row.peak)) choices[index] = {-1, 0, row.peak};
    else if (key[0] < 0) choices[index] = choose_greedily(row, first_id);
    else choices[index] = choose_with_noise(row, first_id, key[0], key[1]);
  });
}

}  // namespace kernels

EXPORT(choose)
