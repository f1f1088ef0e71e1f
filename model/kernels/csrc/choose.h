// The argmax of a row of scores plus the shared noise, which noise.py defines.
#pragma once
#include <vector>

#include "numbers.h"

struct Choice {
  int64_t token_id;  // -1 if the row has a NaN, has overflowed, or allows nothing
  double chance;     // the winner's share of the softmax of the noisy scores
};

inline uint32_t scramble(uint32_t word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6B;
  word = (word ^ (word >> 13)) * 0xC2B2AE35;
  return word ^ (word >> 16);
}

// key is null for a row without noise.
inline Choice choose_in_row(const float* scores, int64_t n, const int64_t* key) {
  // A token this far behind cannot win, and hardly counts in the softmax. Most are, and are spared their logarithms.
  constexpr float kOutOfReach = 14;
  const auto noise_of = [&](uint32_t word) { return static_cast<float>(-std::log(-std::log((word + 0.5) / 0x1p32))); };

  __m256 peaks = _mm256_set1_ps(-INFINITY), faults = _mm256_setzero_ps();
  const auto eight_at = [&](int64_t i) {
    if (i + 8 <= n) return load8(scores + i);
    const __m256i live = first_lanes(n - i);
    return _mm256_blendv_ps(_mm256_set1_ps(-INFINITY), _mm256_maskload_ps(scores + i, live), _mm256_castsi256_ps(live));
  };
  for (int64_t i = 0; i < n; i += 8) {
    const __m256 v = eight_at(i);
    peaks = _mm256_max_ps(peaks, v);
    faults = _mm256_or_ps(faults, _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  }
  const float peak = max8(peaks);
  if (_mm256_movemask_ps(faults) || !std::isfinite(peak)) return {-1, 0};

  static thread_local std::vector<float> contenders;
  contenders.clear();
  const float floor = peak - kOutOfReach;  // the noise is above -3.2, so the winner's score is above this
  float best = -INFINITY;
  int64_t winner = -1;
  for (int64_t i = 0; i < n; i += 8) {
    __m256 bounds = eight_at(i);
    uint32_t words[8];
    if (key) {
      for (uint32_t j = 0; j < 8; ++j) words[j] = scramble(scramble((i + j) ^ key[0]) ^ key[1]);
      // The noise is below -log(1 - u), and so below log(2) for each leading one of the word, and one more.
      for (int j = 0; j < 8; ++j) bounds[j] += 0.7f * (std::countl_one(words[j]) + 2);
    }
    unsigned lanes = _mm256_movemask_ps(_mm256_cmp_ps(bounds, _mm256_set1_ps(floor), _CMP_GE_OQ));
    for (; lanes; lanes &= lanes - 1) {
      const int j = std::countr_zero(lanes);
      contenders.push_back(scores[i + j] + (key ? noise_of(words[j]) : 0.0f));
      if (contenders.back() > best) best = contenders.back(), winner = i + j;
    }
  }
  double total = 0;
  for (const float score : contenders) total += std::exp(score - best);
  return {winner, 1 / total};
}
