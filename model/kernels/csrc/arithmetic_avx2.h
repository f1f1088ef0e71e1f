// These are the arithmetics of quantized.h that need AVX2's own instructions.
#pragma once
#include "quantized.h"

// This looks 4-bit codes up in their table. Only bytes can be shuffled quickly, so it looks up each byte of the floats.
struct TableInFloats : FloatArithmetic<4> {
  __m256i planes[4];  // planes[i] has byte i of each of the table's values.

  explicit TableInFloats(const Quantized& w) {
    const char* table = reinterpret_cast<const char*>(w.table);
    char bytes[4][16];
    for (int i = 0; i < 64; ++i) bytes[i % 4][i / 4] = table[i];
    for (int i = 0; i < 4; ++i) planes[i] = _mm256_broadcastsi128_si256(load_bytes16(bytes[i]));
  }

  // The steps of a word have most of these instructions in common, and the compiler emits those once.
  template <int kStep>
  Words decode(Words words) const {
    const __m256i by_byte = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const __m256i codes = (__m256i)((Words)_mm256_shuffle_epi8((__m256i)words, by_byte) >> kStep % 2 * 4 & 0x0F0F0F0F);
    const auto halves = [&](int plane) {
      const __m256i low = _mm256_shuffle_epi8(planes[plane], codes), high = _mm256_shuffle_epi8(planes[plane + 1], codes);
      return kStep < 4 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
    };
    return (Words)(kStep % 4 < 2 ? _mm256_unpacklo_epi16(halves(0), halves(2)) : _mm256_unpackhi_epi16(halves(0), halves(2)));
  }
};

// Products of bytes could overflow vpmaddubsw here. So the inputs get 16 bits, which costs no more than avoiding that.
struct Int8InIntegers {
  using Input = int16_t;
  static constexpr int kBits = 8, kTileRows = kQuantizedRows;
  explicit Int8InIntegers(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return (Words)((__v16hi)(kStep ? words : words << 8) >> 8); }
  static Words start(const InputGroup&) { return Words{}; }
  static void add(Words& sum, Words w, Words x) {
    sum += (Words)_mm256_madd_epi16((__m256i)w, (__m256i)x);
    asm volatile("" : "+x"(sum));  // Left free to reorder integer additions, GCC spills.
  }
  static Vec total(Words sum) { return to_floats(sum); }
};

// A group's sum stays in two 16-bit halves, each of which takes 16 products of at most 15 * 127.
struct Int4InIntegers {
  using Input = int8_t;
  static constexpr int kBits = 4, kTileRows = kQuantizedRows;
  explicit Int4InIntegers(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return words >> 4 * kStep & 0x0F0F0F0F; }
  static Words start(const InputGroup&) { return Words{}; }
  static void add(Words& sum, Words w, Words x) {
    sum = (Words)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    asm volatile("" : "+x"(sum));
  }
  static Vec total(Words sum) { return to_floats((Words)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1))); }
};

// AVX2 has no product of bf16 values, so the inputs of a bf16 model's quantized matrices stay in float32 too.
using Int8InBfloat16 = Int8InFloats;
using Fp8InBfloat16 = Fp8InFloats;
using TableInBfloat16 = TableInFloats;
