// This kernel computes y = x W^T. Each output is one chain of multiply-adds in the order of k, whichever tile or thread
// computes it, so the result is batch-invariant.
//
// W is packed as [panel][k / group][kPanel columns][group], with a group of 2 for bf16 and int16, or else 1. The file
// that includes this one supplies Vec, kLanes, kMaxRows, kPanelStreams, panels_for(), load(), store() and accumulate().
// X is the type that the inputs are rounded to.
#pragma once
#include <cstring>
#include <vector>

#include "numbers.h"
#include "pool.h"
#include "prefetcher.h"

constexpr int kPanel = 2 * kLanes;
constexpr int kStripe = 64;  // A stripe is the columns of one task. W is padded to whole stripes.

template <class W>
constexpr int kGroup = std::is_same_v<W, bf16> || std::is_same_v<W, int16_t> ? 2 : 1;

// Each panel of a stripe is prefetched in kPanelStreams parts.
constexpr int kStripeStreams = kStripe / kPanel * kPanelStreams;
using StripePrefetcher = Prefetcher<kStripeStreams>;

// Adds `depth` terms to sums[kRows][kStripe], for kPanels panels. x is [k / group][kRows][group].
template <class W, int kRows, int kPanels, class X>
inline void tile(const X* x, const W* w, int64_t panel_size, int64_t depth, float* sums, StripePrefetcher& shared) {
  constexpr int kVecs = 2 * kPanels, kStride = kGroup<W> * kPanel, kBytes = kPanels * kStride * sizeof(W);
  // A round of steps prefetches from each stream once. Choosing a stream in each step would slow the arithmetic.
  constexpr int kFetches = ceil_div(kBytes, 64), kRound = kStripeStreams / kFetches;
  static_assert(kRound * kFetches == kStripeStreams);
  StripePrefetcher prefetcher = shared;  // A copy can stay in registers.
  const auto sum_at = [&](int i) { return sums + i / kVecs * kStripe + i % kVecs * kLanes; };
  Vec acc[kRows][kVecs];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVecs; ++i) acc[i / kVecs][i % kVecs] = load(sum_at(i));
  const auto step = [&] {
    accumulate<W>(acc, x, [&](int v) { return w + v / 2 * panel_size + v % 2 * kLanes * kGroup<W>; });
    w += kStride;
    x += kGroup<W> * kRows;
  };
  const W* end = w + depth * kPanel;
  while (end - w >= kRound * kStride) {
#pragma GCC unroll 8
    for (int s = 0; s < kRound; ++s) {
#pragma GCC unroll 4
      for (int i = 0; i < kFetches; ++i) prefetcher.fetch(s * kFetches + i);
      step();
    }
    prefetcher.advance(kRound * kBytes);
  }
  while (w < end) step();
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVecs; ++i) store(sum_at(i), acc[i / kVecs][i % kVecs]);
  shared.position = prefetcher.position;
}

template <class W, int kRows = kMaxRows, class X>
void row_of_tiles(int64_t rows, const X* x, const W* w, int64_t panel_size, int64_t depth, float* sums,
                  StripePrefetcher& prefetcher) {
  if constexpr (kRows > 1)
    if (rows < kRows) return row_of_tiles<W, kRows - 1>(rows, x, w, panel_size, depth, sums, prefetcher);
  for (int p = 0; p < kStripe / kPanel; p += panels_for(kRows))
    tile<W, kRows, panels_for(kRows)>(x, w + p * panel_size, panel_size, depth, sums + p * kPanel, prefetcher);
}

// Returns a buffer of this thread that starts on a cache line.
inline float* zeroed_sums(int64_t count) {
  struct alignas(64) Line { float values[16]; };
  static thread_local std::vector<Line> buffer;
  buffer.assign(ceil_div(count, 16), Line{});
  return buffer.data()->values;
}

// A Product multiplies some rows by a matrix, one stripe at a time. It cuts the rows into tiles and the depth into blocks.
template <class W, class X = float>
struct Product {
  using Buffer = X;
  static constexpr int kG = kGroup<W>, kWidth = kStripe, kMaxBlock = 512;
  const W* w;
  int64_t rows, in, depth, tiles, block;

  Product(const W* w, int64_t rows, int64_t in, int64_t /* expert */)
      : w(w), rows(rows), in(in), depth(round_up(in, kG)), tiles(ceil_div(rows, kMaxRows)) {
    const int64_t max_block = has_short_blocks() ? short_block() : kMaxBlock;
    block = round_up(ceil_div(depth, ceil_div(depth, max_block)), kG);
  }

  // A lone tile is bound by memory, and does best if this block and the next stay in the L1 cache, unless the block must
  // be cut into streams. Several tiles do better with long blocks, since they load and store their sums less often.
  bool has_short_blocks() const { return tiles == 1 && kPanelStreams == 1; }
  int64_t short_block() const { return (rows <= 2 ? 64 : 128) / sizeof(W); }
  int64_t lookahead(int64_t /* stripe */) const { return 1; }
  int64_t first_row(int64_t t) const { return t * rows / tiles; }
  int64_t input_size() const { return rows * depth; }
  const float* scales() const { return nullptr; }

  // Copies the rows of tile t into `inputs`, which is [depth block][tile][k / group][row][group], the order in which
  // they are read. row_at(r) is the address of row r.
  template <class RowAt>
  void arrange(int64_t t, const RowAt& row_at, X* inputs) const {
    const int64_t top = first_row(t), height = first_row(t + 1) - top;
    for (int64_t r = 0; r < height; ++r) {
      const float* row = row_at(top + r);
      for (int64_t begin = 0; begin < depth; begin += block) {
        const int64_t count = std::min(block, in - begin);
        X rounded[kMaxBlock + 1];
        for (int64_t k = 0; k < count; ++k) narrow(row[begin + k], rounded + k);  // Apart from `place`, this is vectorized.
        rounded[count] = X{};
        place(rounded, begin, top, height, r, inputs);
      }
    }
  }

  // Copies the block that starts at `begin` to its place as row r of a tile.
  void place(const X* values, int64_t begin, int64_t top, int64_t height, int64_t r, X* inputs) const {
    const int64_t length = std::min(block, depth - begin);
    X* to = inputs + begin * rows + top * length + r * kG;
    for (int64_t k = 0; k < length; k += kG) std::memcpy(to + k * height, values + k, kG * sizeof(X));
  }

  // Returns the [rows][kStripe] sums of one stripe, in a buffer of this thread. It prefetches the start of `next_stripe`,
  // which is the stripe that is due lookahead(stripe) tasks later.
  const float* multiply(const X* inputs, int64_t stripe, int64_t next_stripe) const {
    float* sums = zeroed_sums(rows * kStripe);
    for_each_tile(inputs, stripe, next_stripe, [&](int64_t top, int64_t, int64_t, const auto& add_products) {
      add_products(sums + top * kStripe);
    });
    return sums;
  }

  // Calls body for each block and tile, with the tile's first row and height, the block's end, and a function that adds
  // their products to [height][kStripe] sums.
  template <class Body>
  void for_each_tile(const X* inputs, int64_t stripe, int64_t next_stripe, const Body& body) const {
    for (int64_t begin = 0; begin < depth; begin += block) {
      const int64_t length = std::min(block, depth - begin);
      const W* weights = w + stripe * kStripe * depth + begin * kPanel;
      const W* following = begin + length < depth ? weights + length * kPanel : w + next_stripe * kStripe * depth;
      StripePrefetcher::Starts starts;
      for (int i = 0; i < kStripeStreams; ++i) {
        const int64_t k = i / kPanelStreams * depth + i % kPanelStreams * length / kPanelStreams;
        starts[i] = reinterpret_cast<const char*>(following + k * kPanel);
      }
      StripePrefetcher prefetcher(starts, tiles);
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t top = first_row(t), height = first_row(t + 1) - top;
        body(top, height, begin + length, [&](float* sums) {
          row_of_tiles<W>(height, inputs + begin * rows + top * length, weights, depth * kPanel, length, sums, prefetcher);
        });
      }
    }
  }
};

// Packs a row-major [count, in] matrix as the output features of W from `first` on. `to` must be zeroed.
// rows_at(first, count) returns some consecutive rows of the matrix.
template <class W, class RowsAt>
void pack(Pool& pool, const RowsAt& rows_at, W* to, int64_t in, int64_t first, int64_t count) {
  constexpr int kG = kGroup<W>;
  const int64_t depth = round_up(in, kG), whole = in / kG * kG, skipped = first / kPanel;
  pool.run(ceil_div(first + count, kPanel) - skipped, [&](int64_t task) {
    const int64_t start = (skipped + task) * kPanel;
    const int64_t left = std::max(start, first), width = std::min(start + kPanel, first + count) - left;
    const W* source = rows_at(left - first, width);
    W* panel = to + start * depth + (left - start) * kG;
    for (int64_t begin = 0; begin < whole; begin += 64)
      for (int64_t c = 0; c < width; ++c)
        for (int64_t k = begin; k < std::min(whole, begin + 64); k += kG)
          std::memcpy(panel + k * kPanel + c * kG, source + c * in + k, kG * sizeof(W));
    for (int64_t c = 0; c < width && whole < in; ++c) panel[whole * kPanel + c * kG] = source[c * in + whole];
  });
}
