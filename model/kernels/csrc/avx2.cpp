// This file builds the AVX2 library. Its 16 registers hold up to 12 vectors of the matmul's sums.
#include <cstring>

#include "numbers.h"

using Vec = __m256;
using Words = __v8su;
using Ints = __v8si;
constexpr int kLanes = 8, kMaxRows = 6, kQuantizedRows = 5, kPanelStreams = 1;
constexpr bool kHasBfloat16 = false;

// A tile of fewer rows takes more columns, so that there are enough independent sums to hide the FMA's latency.
constexpr int panels_for(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

template <class T>
inline Vec load(const T* p) { return load8(p); }
inline Words load_unsigned(const uint8_t* p) {
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
}
inline __v16hu load_as_shorts(const void* bytes) { return (__v16hu)_mm256_cvtepi8_epi16(load_bytes16(bytes)); }
inline Vec to_floats(Words integers) { return _mm256_cvtepi32_ps((__m256i)integers); }
inline void store(float* p, Vec v) { _mm256_storeu_ps(p, v); }
inline Vec broadcast(float v) { return _mm256_set1_ps(v); }
// These two return b in a lane where either is NaN.
inline Vec min_lanes(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec max_lanes(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec fma_lanes(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec exp_lanes(Vec x) { return exp8(x); }

// Adds one step's products to a tile's sums. weights_at(v) is the address of the weights for the v-th vector of sums.
template <class W, int kRows, int kVecs, class WeightsAt>
inline void accumulate(Vec (&acc)[kRows][kVecs], const float* x, const WeightsAt& weights_at) {
#pragma GCC unroll 4
  for (int v = 0; v < kVecs; v += 2) {
    const Vec left = load8(weights_at(v)), right = load8(weights_at(v + 1));
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec input = _mm256_set1_ps(x[r]);
      add_product(acc[r][v], input, left);
      add_product(acc[r][v + 1], input, right);
    }
  }
}

// In fixed point, the sums are 32-bit integers, and each word holds the values for k and k + 1.
template <class W, int kRows, int kVecs, class WeightsAt>
inline void accumulate(Vec (&acc)[kRows][kVecs], const int16_t* x, const WeightsAt& weights_at) {
  const auto add = [](Vec& sum, __m256i inputs, __m256i weights) {
    Vec value = sum, products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(value), "=&x"(products) : "x"(inputs), "x"(weights));
    sum = value;
  };
#pragma GCC unroll 4
  for (int v = 0; v < kVecs; v += 2) {
    const __m256i* words = reinterpret_cast<const __m256i*>(weights_at(v));
    const __m256i left = _mm256_loadu_si256(words), right = _mm256_loadu_si256(words + 1);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      int32_t pair;
      std::memcpy(&pair, x + 2 * r, sizeof pair);
      const __m256i inputs = _mm256_set1_epi32(pair);
      add(acc[r][v], inputs, left);
      add(acc[r][v + 1], inputs, right);
    }
  }
}

#include "arithmetic_avx2.h"
#include "exports.h"
