// This header emulates the library's AVX-512 instructions lane by lane, so that any processor can test its kernels.
#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

template <class To>
To read_as(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class Vector, class Lane>
Vector by_lane(const Lane& lane) {
  Vector result;
  for (int i = 0; i < 16; ++i) result[i] = lane(i);
  return result;
}

inline float bf16_at(__m512bh v, int i) {
  return std::bit_cast<float>(uint32_t{read_as<uint16_t>(reinterpret_cast<const char*>(&v) + 2 * i)} << 16);
}

inline __m512 emulated_dpbf16(__m512 sum, __m512bh a, __m512bh b) {
  return by_lane<__m512>([&](int i) {
    const float odd = std::fma(bf16_at(a, 2 * i + 1), bf16_at(b, 2 * i + 1), sum[i]);
    return std::fma(bf16_at(a, 2 * i), bf16_at(b, 2 * i), odd);
  });
}
inline __m512i emulated_dpbusd(__m512i sum, __m512i a, __m512i b) {
  return (__m512i)by_lane<__v16si>([&](int i) {
    int total = ((__v16si)sum)[i];
    for (int j = 4 * i; j < 4 * i + 4; ++j) total += ((__v64qu)a)[j] * static_cast<int8_t>(((__v64qu)b)[j]);
    return total;
  });
}
inline __m512i emulated_dpwssd(__m512i sum, __m512i a, __m512i b) {
  return (__m512i)((__v16su)sum + (__v16su)by_lane<__v16si>([&](int i) {
    return ((__v32hi)a)[2 * i] * ((__v32hi)b)[2 * i] + ((__v32hi)a)[2 * i + 1] * ((__v32hi)b)[2 * i + 1];
  }));
}
inline __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
  return by_lane<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline __m512 emulated_cvtph(__m256i v) {
  return by_lane<__m512>([&](int i) { return _cvtsh_ss(((__v16hu)v)[i]); });
}
inline __m512 emulated_min(__m512 a, __m512 b) { return a < b ? a : b; }
inline __m512 emulated_max(__m512 a, __m512 b) { return a > b ? a : b; }
inline __m512 emulated_round(__m512 v, int) { return by_lane<__m512>([&](int i) { return std::nearbyint(v[i]); }); }
inline __m512 emulated_scalef(__m512 a, __m512 b) {
  return by_lane<__m512>([&](int i) { return a[i] * std::exp2(b[i]); });
}
inline __m512 emulated_set1(float v) { return by_lane<__m512>([&](int) { return v; }); }
inline __m512i emulated_set1(int32_t v) { return (__m512i)by_lane<__v16si>([&](int) { return v; }); }

#define _mm512_loadu_ps read_as<__m512>
#define _mm512_loadu_si512 read_as<__m512i>
#define _mm512_storeu_ps(p, v) std::memcpy(p, &(v), 64)
#define _mm512_set1_ps emulated_set1
#define _mm512_set1_epi32 emulated_set1
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_min_ps emulated_min
#define _mm512_max_ps emulated_max
#undef _mm512_roundscale_ps  // Without optimization, GCC defines it as a macro.
#define _mm512_roundscale_ps emulated_round
#define _mm512_scalef_ps emulated_scalef
#define _mm512_dpbf16_ps emulated_dpbf16
#define _mm512_dpwssd_epi32 emulated_dpwssd
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_permutexvar_ps(indices, v) __builtin_shuffle(v, (__v16si)(indices))
#define _mm512_permutexvar_epi16(indices, v) __builtin_shuffle((__v32hu)(v), (__v32hu)(indices))
#define _mm512_cvtepu8_epi32(v) (__m512i) __builtin_convertvector((__v16qu)(v), __v16si)
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_cvtepu16_epi32(v) (__m512i) __builtin_convertvector((__v16hu)(v), __v16si)
#define _mm512_cvtepi8_epi16(v) (__m512i) __builtin_convertvector((__v32qs)(v), __v32hi)
#define _mm512_cvtepi8_epi32(v) (__m512i) __builtin_convertvector((__v16qs)(v), __v16si)
#define _mm512_cvtepi32_ps(v) __builtin_convertvector((__v16si)(v), __m512)
