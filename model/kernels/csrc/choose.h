// This kernel samples a token: the argmax of a row's scores plus the Gumbel noise that noise.py defines.
#pragma once
#include <vector>

#include "numbers.h"

struct Choice {
  int64_t token_id;    // The id is -1 if the row has a NaN, has overflowed, or allows no token.
  double probability;  // The probability comes from the softmax of the scores plus the noise.
};

inline uint32_t mix32(uint32_t word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6B;
  word = (word ^ (word >> 13)) * 0xC2B2AE35;
  return word ^ (word >> 16);
}

// Returns the row's token. `key` is null for a greedy row, which gets no noise.
inline Choice choose_in_row(const float* scores, int64_t n, const int64_t* key) {
  // A token this far below the best cannot win, and hardly counts in the softmax. Most tokens are that far below, so
  // their exact noise, which takes two logarithms, is never computed.
  constexpr float kMaxDeficit = 14;
  const auto noise_of = [&](uint32_t word) { return static_cast<float>(-std::log(-std::log((word + 0.5) / 0x1p32))); };

  __m256 maxima = _mm256_set1_ps(-INFINITY), nans = _mm256_setzero_ps();
  const auto load_at = [&](int64_t i) {
    if (i + 8 <= n) return load8(scores + i);
    const __m256i mask = first_lanes(n - i);
    return _mm256_blendv_ps(_mm256_set1_ps(-INFINITY), _mm256_maskload_ps(scores + i, mask), _mm256_castsi256_ps(mask));
  };
  for (int64_t i = 0; i < n; i += 8) {
    const __m256 v = load_at(i);
    maxima = _mm256_max_ps(maxima, v);
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  }
  const float max_score = max8(maxima);
  if (_mm256_movemask_ps(nans) || !std::isfinite(max_score)) return {-1, 0};

  static thread_local std::vector<float> candidates;
  candidates.clear();
  const float floor = max_score - kMaxDeficit;  // The noise is above -3.2, so the winner's score is above this.
  float best = -INFINITY;
  int64_t winner = -1;
  for (int64_t i = 0; i < n; i += 8) {
    __m256 bounds = load_at(i);
    uint32_t words[8];
    if (key) {
      for (uint32_t j = 0; j < 8; ++j) words[j] = mix32(mix32((i + j) ^ key[0]) ^ key[1]);
      // The noise is below -log(1 - u), and so below log(2) for each leading one of the word, and one more.
      for (int j = 0; j < 8; ++j) bounds[j] += 0.7f * (std::countl_one(words[j]) + 2);
    }
    unsigned lanes = _mm256_movemask_ps(_mm256_cmp_ps(bounds, _mm256_set1_ps(floor), _CMP_GE_OQ));
    for (; lanes; lanes &= lanes - 1) {
      const int j = std::countr_zero(lanes);
      candidates.push_back(scores[i + j] + (key ? noise_of(words[j]) : 0.0f));
      if (candidates.back() > best) best = candidates.back(), winner = i + j;
    }
  }
  double total = 0;
  for (const float score : candidates) total += std::exp(score - best);
  return {winner, 1 / total};
}
