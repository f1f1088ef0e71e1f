// This file builds the AVX-512 BF16 library, in which only the matmul differs from the AVX2 one. Its 32 registers hold
// the sums of 12 rows by 32 columns.
#include <cstring>

#include "numbers.h"

using Vec = __m512;
constexpr int kLanes = 16, kMaxRows = 12;

constexpr int panels_for(int rows) { return rows <= 5 ? 2 : 1; }

// The dot-product instruction takes bf16 on both sides.
template <class W>
using Input = std::conditional_t<std::is_same_v<W, bf16>, bf16, float>;

inline void store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline Vec load(const f16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))); }
inline Vec load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes16(p))); }

template <class W, int kRows, int kVecs, class WeightsAt>
inline void accumulate(Vec (&acc)[kRows][kVecs], const Input<W>* x, const WeightsAt& weights_at) {
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVecs; ++i) {
    const int r = i / kVecs, v = i % kVecs;
    if constexpr (std::is_same_v<W, bf16>) {
      int32_t pair;
      std::memcpy(&pair, x + 2 * r, sizeof pair);
      const __m512bh weights = (__m512bh)_mm512_loadu_si512(weights_at(v));
      acc[r][v] = _mm512_dpbf16_ps(acc[r][v], (__m512bh)_mm512_set1_epi32(pair), weights);
    } else {
      acc[r][v] = _mm512_fmadd_ps(_mm512_set1_ps(x[r]), load(weights_at(v)), acc[r][v]);
    }
  }
}

#include "exports.h"
