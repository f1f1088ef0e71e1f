// A Prefetcher fetches the next block of weights a little at a time while the tiles work on the current block. That keeps
// memory busy while later rows reuse cached weights.
//
// It takes turns between several streams. On an Intel Xeon, eight of them read a third faster than one.
#pragma once
#include <array>

#include "numbers.h"

template <int kStreams>
struct Prefetcher {
  using Starts = std::array<const char*, kStreams>;
  static constexpr int64_t kUnit = 256;  // Positions count this many units to a byte, since a step can be less than one.

  const Starts& starts;
  int64_t step;  // A cache line of the current block advances all the streams by this much.
  int64_t position = 0;

  // The block is fetched in `passes` passes over the current one, each with a fetch for every cache line.
  Prefetcher(const Starts& starts, int64_t passes) : starts(starts), step(ceil_div(64 * kUnit / kStreams, passes)) {}

  void fetch(uint64_t turn) const { __builtin_prefetch(starts[turn % kStreams] + uint64_t(position) / kUnit); }

  // Moves on, once a tile has read this many bytes of the current block. They must be whole cache lines.
  void advance(int64_t bytes) { position += step * (bytes / 64); }
};
