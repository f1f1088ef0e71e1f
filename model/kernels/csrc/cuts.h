// These kernels drop tokens from rows of scores: by a bit mask, or by min-p, top-k and top-p, without sorting.
//
// The exponential here may differ from torch's in its last bits. A row in which that could move a threshold is left to
// the reference, so that both keep the same tokens.
#pragma once
#include <cfloat>
#include <optional>

#include "kernel.h"
#include "score_row.h"

namespace cuts {

constexpr float kUnitWeight = 0x1p40f;  // This must match UNIT_WEIGHT in operands.py.
constexpr float kWeightless = 28;       // A token this far below the peak has a weight of 0.
constexpr double kExpError = 0x1p-21;   // The two exponentials differ by less than this share.

struct Settings { double temperature, min_p, top_k, top_p; };

// A key orders as its score does. The amount is 1 for top-k, and the token's weight for top-p.
struct Token { int32_t key; float amount; };

// `above` sums the amounts of the tokens above the score, and `through` also those of the tokens that have it.
struct Threshold { float score; int64_t above, through; };

inline int32_t flip_negative(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }
inline int32_t key_of(float score) { return flip_negative(std::bit_cast<int32_t>(score + 0.0f)); }  // -0 becomes 0.

// Returns the highest score whose `through` reaches `needed`, or else the lowest. It uses up the tokens.
inline Threshold radix_search(std::vector<Token>& tokens, double needed) {
  constexpr int kDigitBits = 9;
  for (int64_t above = 0;;) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (const Token& token : tokens) low = std::min(low, token.key), high = std::max(high, token.key);
    const auto distance = [high](int32_t key) { return uint32_t(high) - uint32_t(key); };
    const int shift = std::max(0, int(std::bit_width(distance(low))) - kDigitBits);
    int64_t histogram[1 << kDigitBits] = {};
    for (const Token& token : tokens) histogram[distance(token.key) >> shift] += int64_t(token.amount);
    if (low == high) return {std::bit_cast<float>(flip_negative(high)), above, above + histogram[0]};
    uint32_t digit = 0;
    for (; digit < distance(low) >> shift && double(above + histogram[digit]) < needed; ++digit)
      above += histogram[digit];
    std::erase_if(tokens, [&](const Token& token) { return distance(token.key) >> shift != digit; });
  }
}

// Searches the tokens at or above `floor`. The blocks' maxima are searched first: they are some of the tokens, so if
// they reach `needed` alone, their threshold is a higher floor.
template <class AmountsOf>
Threshold search_row(const ScoreRow& row, float floor, double needed, const AmountsOf& amounts_of) {
  static thread_local std::vector<Token> buffer;
  std::vector<Token>& tokens = buffer;
  const auto collect = [&](Vec v, int64_t) {
    const unsigned lanes = lanes_at_least(v, broadcast(floor));
    if (!lanes) return;
    const Vec amounts = amounts_of(v);
    for_each_lane(lanes, [&](int j) { tokens.push_back({key_of(v[j]), amounts[j]}); });
  };
  tokens.clear();
  for_each_vector(row.maxima.data(), 0, row.maxima.size(), collect);
  if (const Threshold bound = radix_search(tokens, needed); bound.through >= needed) floor = bound.score;
  tokens.clear();
  row.for_each_vector_near(floor, collect);
  return radix_search(tokens, needed);
}

inline std::optional<float> min_p_floor(const ScoreRow& row, float min_p) {
  if (min_p < 1e-30f) return std::nullopt;  // Near float32's underflow, kExpError does not hold.
  const double cutoff = std::log(double{min_p});
  const double margin = kExpError * (1 - cutoff);
  const Vec low = broadcast(cutoff - margin), high = broadcast(std::min(0.0, cutoff + margin));
  Vec lowest = broadcast(row.peak);
  unsigned undecided = 0;
  row.for_each_vector_near(row.peak + (low[0] - 1), [&](Vec v, int64_t) {
    const Vec deficits = v - row.peak;
    undecided |= lanes_at_least(deficits, low) ^ lanes_at_least(deficits, high);
    lowest = min_lanes(lowest, deficits >= high ? v : lowest);
  });
  if (undecided) return std::nullopt;
  float floor = row.peak;
  for (int j = 0; j < kLanes; ++j) floor = std::min(floor, float{lowest[j]});
  return floor;
}

// Sums the integer weights of the tokens at or above `floor`. Each is split in two halves, which fit 32-bit lanes.
inline int64_t total_weight(const ScoreRow& row, float floor) {
  int64_t total = 0;
  row.for_each_block_reaching(floor, [&](int64_t begin, int64_t end) {
    Ints uppers{}, lowers{};
    for_each_vector(row.scores, begin, end, [&](Vec v, int64_t) {
      const Vec scaled = v >= floor ? exp_lanes(v - row.peak) * (kUnitWeight / 0x1p20f) : Vec{};
      const Ints upper = __builtin_convertvector(scaled, Ints);
      uppers += upper;
      lowers += __builtin_convertvector((scaled - to_floats((Words)upper)) * 0x1p20f, Ints);
    });
    for (int j = 0; j < kLanes; ++j) total += (int64_t{uppers[j]} << 20) + lowers[j];
  });
  return total;
}

inline std::optional<float> top_p_floor(const ScoreRow& row, float floor, double top_p) {
  floor = std::max(floor, row.peak - kWeightless);
  const double total = total_weight(row, floor);
  const double needed = top_p * total;
  // Even a whole row of tokens below this score would weigh only half of what top-p drops.
  const float tail = row.peak + std::log((total - needed) / kUnitWeight / (2 * row.width));
  const auto weights_of = [&](Vec v) { return exp_lanes(v - row.peak) * kUnitWeight; };
  const Threshold found = search_row(row, std::max(floor, tail), needed, weights_of);
  // This bounds how far other last bits move a sum relative to `needed`. Each weight may also round to another integer.
  const auto margin = [&](double sum) {
    return kExpError * ((1 - top_p) * sum + top_p * (total - sum)) + 2 * row.width;
  };
  if (found.above && needed - found.above <= margin(found.above)) return std::nullopt;
  if (found.through - needed <= margin(found.through)) return std::nullopt;
  return found.score;
}

// Returns the lowest score that the cuts keep, or nothing if the reference must decide.
inline std::optional<float> floor_of(const ScoreRow& row, const Settings& settings) {
  if (!std::isfinite(row.peak)) return -INFINITY;
  std::optional<float> floor = settings.min_p > 0 ? min_p_floor(row, settings.min_p) : -FLT_MAX;
  if (floor && settings.top_k > 0 && settings.top_k < row.width)
    floor = search_row(row, *floor, settings.top_k, [](Vec) { return broadcast(1); }).score;
  return floor && settings.top_p < 1 ? top_p_floor(row, *floor, settings.top_p) : floor;
}

// Returns false if it has divided the row by its temperature, but has left its cuts to the reference.
inline bool scale_and_cut_row(float* scores, int64_t width, const Settings& settings) {
  if (const float temperature = settings.temperature; temperature != 1)
    for (int64_t i = 0; i < width; ++i) scores[i] /= temperature;
  if (settings.min_p == 0 && settings.top_k <= 0 && settings.top_p == 1) return true;
  const std::optional<float> found = floor_of(ScoreRow(scores, width), settings);
  if (!found) return false;
  const float floor = *found;
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const Vec v = load(scores + i);
    store(scores + i, v < floor ? broadcast(-INFINITY) : v);
  }
  std::replace_if(scores + i, scores + width, [floor](float score) { return score < floor; }, -INFINITY);
  return true;
}

inline void mask_row(float* scores, const uint8_t* mask, int64_t width) {
  constexpr __v8si kBits = {1, 2, 4, 8, 16, 32, 64, 128};
  int64_t i = 0;
  for (; i + 8 <= width; i += 8)
    _mm256_storeu_ps(scores + i, (kBits & int{mask[i / 8]}) != 0 ? load8(scores + i) : _mm256_set1_ps(-INFINITY));
  for (; i < width; ++i)
    if (!(mask[i / 8] >> i % 8 & 1)) scores[i] = -INFINITY;
}

}  // namespace cuts

namespace kernels {

// masks has a row of bits for each of the `count` listed rows.
void mask_tokens(Pool& pool, float* scores, const int64_t* rows, const uint8_t* masks, int64_t count, int64_t width) {
  pool.run(count, [&](int64_t i) { cuts::mask_row(scores + rows[i] * width, masks + i * ceil_div(width, 8), width); });
}

void scale_and_cut(Pool& pool, float* scores, const cuts::Settings* settings, bool* is_undecided, int64_t rows,
                   int64_t width) {
  pool.run(rows, [&](int64_t row) {
    is_undecided[row] = !cuts::scale_and_cut_row(scores + row * width, width, settings[row]);
  });
}

}  // namespace kernels

EXPORT(mask_tokens)
EXPORT(scale_and_cut)
