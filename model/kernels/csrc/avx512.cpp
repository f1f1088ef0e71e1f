// This file builds the AVX-512 library. Its 32 registers hold the matmul's sums for 12 rows by 32 columns.
//
// Only the matmuls with bf16 inputs use AVX-512 BF16, so a processor without it can run everything else.
#include <cstring>

#include "numbers.h"

using Vec = __m512;
using Words = __v16su;
using Ints = __v16si;
constexpr int kLanes = 16, kMaxRows = 12, kQuantizedRows = 8, kPanelStreams = 4;
constexpr bool kHasBfloat16 = true;

constexpr int panels_for(int rows) { return rows <= 5 ? 2 : 1; }

inline void store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline Vec load(const f16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))); }
inline Vec load(const bf16* p) {
  return (Vec)((__v16su)_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))) << 16);
}
inline Vec load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes16(p))); }
inline Words load_unsigned(const uint8_t* p) { return (Words)_mm512_cvtepu8_epi32(load_bytes16(p)); }
inline __v32hu load_as_shorts(const void* bytes) {
  return (__v32hu)_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(bytes)));
}
inline Vec to_floats(Words integers) { return _mm512_cvtepi32_ps((__m512i)integers); }
inline Vec broadcast(float v) { return _mm512_set1_ps(v); }
// These two return b in a lane where either is NaN.
inline Vec min_lanes(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec max_lanes(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec fma_lanes(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline void add_product(Vec& sum, Vec a, Vec b) { sum = fma_lanes(a, b, sum); }

// Gives each lane the same bits as exp8 does.
inline Vec exp_lanes(Vec x) {
  x = min_lanes(broadcast(88.0f), max_lanes(broadcast(-80.0f), x));
  const Vec n = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Vec r = fma_lanes(n, broadcast(-kLn2Low), fma_lanes(n, broadcast(-kLn2High), x));
  Vec series = broadcast(1.0f / 5040);
  for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f})
    series = fma_lanes(series, r, broadcast(1.0f / factorial));
  return _mm512_scalef_ps(series, n);
}

// Adds one step's products to a tile's sums. weights_at(v) is the address of the weights for the v-th vector of sums.
template <class W, int kRows, int kVecs, class X, class WeightsAt>
inline void accumulate(Vec (&acc)[kRows][kVecs], const X* x, const WeightsAt& weights_at) {
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVecs; ++i) {
    const int r = i / kVecs, v = i % kVecs;
    if constexpr (std::is_same_v<X, float>) {
      add_product(acc[r][v], broadcast(x[r]), load(weights_at(v)));
    } else {  // The dot-product instructions take a pair of values on each side.
      int32_t pair;
      std::memcpy(&pair, x + 2 * r, sizeof pair);
      const __m512i inputs = _mm512_set1_epi32(pair), weights = _mm512_loadu_si512(weights_at(v));
      if constexpr (std::is_same_v<X, bf16>) acc[r][v] = _mm512_dpbf16_ps(acc[r][v], (__m512bh)inputs, (__m512bh)weights);
      else acc[r][v] = (Vec)_mm512_dpwssd_epi32((__m512i)acc[r][v], inputs, weights);
    }
  }
}

#include "arithmetic_avx512.h"
#include "exports.h"
