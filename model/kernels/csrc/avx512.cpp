// The kernels for AVX-512 BF16: 32 registers hold the sums of 12 rows by 32 columns. Only the matmul differs from AVX2.
#include <cstring>
#include <type_traits>

#include "numbers.h"

using Vec = __m512;
constexpr int kLanes = 16, kMaxRows = 12, kSpreadSums = 20;

// The dot-product instruction takes bf16 on both sides.
template <class W>
using Input = std::conditional_t<std::is_same_v<W, bf16>, bf16, float>;

inline void store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline Vec load(const f16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))); }
inline Vec load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes16(p))); }

template <int kRows, class W>
inline void accumulate(Vec (&acc)[kRows][2], const float* x, const W* w) {
  const Vec left = load(w), right = load(w + kLanes);
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
    const Vec input = _mm512_set1_ps(x[r]);
    acc[r][0] = _mm512_fmadd_ps(input, left, acc[r][0]);
    acc[r][1] = _mm512_fmadd_ps(input, right, acc[r][1]);
  }
}

template <int kRows>
inline void accumulate(Vec (&acc)[kRows][2], const bf16* x, const bf16* w) {
  const __m512bh left = (__m512bh)_mm512_loadu_si512(w), right = (__m512bh)_mm512_loadu_si512(w + 2 * kLanes);
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
    int32_t pair;
    std::memcpy(&pair, x + 2 * r, sizeof pair);
    const __m512bh input = (__m512bh)_mm512_set1_epi32(pair);
    acc[r][0] = _mm512_dpbf16_ps(acc[r][0], input, left);
    acc[r][1] = _mm512_dpbf16_ps(acc[r][1], input, right);
  }
}

#include "exports.h"
