// These are the arithmetics of quantized.h that need AVX-512's own instructions.
#pragma once
#include "quantized.h"

using Halves = uint16_t __attribute__((vector_size(64)));

struct TableInFloats : FloatArithmetic<4> {
  Vec table;
  explicit TableInFloats(const Quantized& w) : table(load(w.table)) {}
  template <int kStep>
  Words decode(Words words) const { return (Words)_mm512_permutexvar_ps((__m512i)(words >> 4 * kStep), table); }
};

// A bf16 model's inputs are rounded to bf16, as they are for a plain matrix. That type holds every code's value exactly,
// apart from those of bitsandbytes.
template <int kCodeBits>
struct Bfloat16Arithmetic : FloatArithmetic<kCodeBits> {
  using Input = bf16;
  static void add(Words& sum, Words w, Words x) { sum = (Words)_mm512_dpbf16_ps((Vec)sum, (__m512bh)w, (__m512bh)x); }
};

struct TableInBfloat16 : Bfloat16Arithmetic<4> {
  Halves table;  // The values are there twice, because an index has five bits.
  explicit TableInBfloat16(const Quantized& w) {
    bf16 values[32];
    for (int i = 0; i < 16; ++i) narrow(w.table[i], values + i), values[16 + i] = values[i];
    std::memcpy(&table, values, sizeof table);
  }
  template <int kStep>
  Words decode(Words words) const {
    return (Words)_mm512_permutexvar_epi16((__m512i)(words >> 4 * kStep), (__m512i)table);
  }
};

struct Int8InBfloat16 : Bfloat16Arithmetic<8> {
  explicit Int8InBfloat16(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) {
    return Int8InFloats::decode<kStep>(words) >> 16 | Int8InFloats::decode<kStep + 2>(words);
  }
};

struct Fp8InBfloat16 : Bfloat16Arithmetic<8> {
  explicit Fp8InBfloat16(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) {
    constexpr Halves kSubnormals{0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60};  // These are i / 512.
    const Halves codes = (Halves)words >> 8 * kStep, magnitudes = codes & 0x7F;
    const Halves subnormal = (Halves)_mm512_permutexvar_epi16((__m512i)magnitudes, (__m512i)kSubnormals);
    return (Words)((magnitudes < 8 ? subnormal : (magnitudes << 4) + 0x3C00) | (codes << 8 & 0x8000));
  }
};

// VNNI multiplies unsigned bytes, which are the weights here, by signed ones.
template <int kCodeBits>
struct IntegerArithmetic {
  using Input = int8_t;
  static constexpr int kBits = kCodeBits, kTileRows = kQuantizedRows;
  static void add(Words& sum, Words w, Words x) { sum = (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
  static Vec total(Words sum) { return to_floats(sum); }
};

struct Int8InIntegers : IntegerArithmetic<8> {
  explicit Int8InIntegers(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return words ^ 0x80808080; }
  static Words start(const InputGroup& inputs) { return (Words)(Ints{} + inputs.offset); }
};

struct Int4InIntegers : IntegerArithmetic<4> {
  explicit Int4InIntegers(const Quantized&) {}
  template <int kStep>
  static Words decode(Words words) { return words >> 4 * kStep & 0x0F0F0F0F; }
  static Words start(const InputGroup&) { return Words{}; }
};
