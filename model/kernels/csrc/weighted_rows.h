// This file has the weighted sum of rows, which carries the arithmetic of attention and of an adapter's B matrix.
#pragma once
#include "numbers.h"

template <class T>
struct Strided {
  T* data;
  int64_t stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};

// These two give a vector of kWidth lanes, which is either kLanes or 8.
template <int kWidth, class T>
inline auto load_lanes(const T* p) {
  if constexpr (kWidth == 8) return load8(p);
  else return load(p);
}
template <int kWidth>
inline auto broadcast_lanes(float v) {
  if constexpr (kWidth == 8) return _mm256_set1_ps(v);
  else return broadcast(v);
}

// Adds to out[r][0..n) the sum over j < count of weights[r][j] * rows[j][0..n), taken in the order of j. No lane meets
// another, so the width of the vectors changes no bit.
// Meanwhile it prefetches the same range of `next_rows`, which the caller will pass as the rows next time.
template <int kRows, class T>
inline void add_weighted_rows(Strided<float> out, Strided<const float> weights, Strided<T> rows, int64_t count,
                              int64_t n, const std::type_identity_t<T>* next_rows) {
  int64_t i = 0;
  const auto strips = [&]<int kVecs, int kWidth = kLanes>() {
    using Lanes = decltype(broadcast_lanes<kWidth>(0));
    for (; i + kWidth * kVecs <= n; i += kWidth * kVecs) {
      Lanes sums[kRows * kVecs];
#pragma GCC unroll 24
      for (int s = 0; s < kRows * kVecs; ++s) sums[s] = load_lanes<kWidth>(out[s / kVecs] + i + s % kVecs * kWidth);
      for (int64_t j = 0; j < count; ++j) {
        for (size_t at = 0; at < kWidth * kVecs; at += 64 / sizeof(T))
          __builtin_prefetch(next_rows + j * rows.stride + i + at);
        Lanes terms[kVecs];
#pragma GCC unroll 24
        for (int s = 0; s < kRows * kVecs; ++s) {
          if (s < kVecs) terms[s] = load_lanes<kWidth>(rows[j] + i + s * kWidth);
          add_product(sums[s], broadcast_lanes<kWidth>(weights[s / kVecs][j]), terms[s % kVecs]);
        }
      }
#pragma GCC unroll 24
      for (int s = 0; s < kRows * kVecs; ++s) {
        float* to = out[s / kVecs] + i + s % kVecs * kWidth;
        if constexpr (kWidth == 8) _mm256_storeu_ps(to, sums[s]);
        else store(to, sums[s]);
      }
    }
  };
  if constexpr (kRows <= 2) strips.template operator()<8 / kRows>();
  if constexpr (kRows == 1 && kLanes > 8) strips.template operator()<4>();  // This covers a head of 64 features.
  strips.template operator()<2>();
  strips.template operator()<1>();
  if constexpr (kLanes > 8) strips.template operator()<1, 8>();
  for (; i < n; ++i)
    for (int r = 0; r < kRows; ++r)
      for (int64_t j = 0; j < count; ++j) out[r][i] = std::fma(weights[r][j], widen(rows[j][i]), out[r][i]);
}
