// The kernels for AVX2: 16 registers hold the sums of 6 rows by 16 columns.
#include "numbers.h"

using Vec = __m256;
constexpr int kLanes = 8, kMaxRows = 6, kSpreadSums = 8;

template <class W>
using Input = float;

inline Vec load(const float* p) { return load8(p); }
inline void store(float* p, Vec v) { _mm256_storeu_ps(p, v); }

template <int kRows, int kStride>
inline void multiply_add(Vec (&acc)[kRows][2], const float* x, Vec left, Vec right) {
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    const Vec input = _mm256_set1_ps(x[r * kStride]);
    acc[r][0] = _mm256_fmadd_ps(input, left, acc[r][0]);
    acc[r][1] = _mm256_fmadd_ps(input, right, acc[r][1]);
  }
}

template <int kRows, class W>
inline void accumulate(Vec (&acc)[kRows][2], const float* x, const W* w) {
  multiply_add<kRows, 1>(acc, x, load8(w), load8(w + kLanes));
}

// Each 32-bit word holds a column's weights for k and k + 1: a shift widens the first, and a mask the second.
template <int kRows>
inline void accumulate(Vec (&acc)[kRows][2], const float* x, const bf16* w) {
  // Volatile makes the compiler load each word twice, instead of spilling a sum to keep it in a register.
  const volatile __m256i* words = reinterpret_cast<const volatile __m256i*>(w);
  const auto first = [](__m256i v) { return _mm256_castsi256_ps(_mm256_slli_epi32(v, 16)); };
  const auto second = [](__m256i v) { return _mm256_castsi256_ps(_mm256_and_si256(v, _mm256_set1_epi32(0xFFFF0000))); };
  multiply_add<kRows, 2>(acc, x, first(words[0]), first(words[1]));
  multiply_add<kRows, 2>(acc, x + 1, second(words[0]), second(words[1]));
}

#include "exports.h"
