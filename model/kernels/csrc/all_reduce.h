// This all-reduce runs through shared memory. Every rank adds the parts in rank order, so all get the same bits.
#pragma once
#include <immintrin.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

// This header starts the shared memory, which is zeroed at first. Two sets of slots follow it, with one for each rank.
struct alignas(64) SharedReduce {
  std::atomic<uint32_t> timed_out;  // This flag comes first, where shared_memory_reduce.py reads it.
  std::atomic<uint32_t> round, arrived, sleeping;

  void futex(int operation, uint32_t value, const timespec* timeout) {
    syscall(SYS_futex, &round, operation, value, timeout);
  }

  // Returns once every rank has arrived, or once one has waited too long.
  void barrier(uint32_t current, uint32_t size, double timeout_s) {
    if (++arrived == size) {
      arrived = 0;
      ++round;
      if (sleeping) futex(FUTEX_WAKE, INT_MAX, nullptr);
      return;
    }
    // Ranks with their own cores arrive almost together, so a short spin is cheaper than sleeping and being woken.
    // The spin yields, for ranks that share a core.
    constexpr double kSpinSeconds = 1e-3;
    constexpr timespec kSleep{1, 0};
    const auto start = std::chrono::steady_clock::now();
    while (round == current && !timed_out) {
      const double waited = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (waited > timeout_s) {
        timed_out = 1;
      } else if (waited < kSpinSeconds) {
        sched_yield();
      } else {
        ++sleeping;
        futex(FUTEX_WAIT, current, &kSleep);
        --sleeping;
      }
    }
  }

  void all_reduce(float* x, int64_t count, int64_t rank, int64_t size, int64_t slot_size, double timeout_s) {
    for (int64_t offset = 0; offset < count && !timed_out; offset += slot_size) {
      // The sets alternate: a rank can be one round ahead of the slowest reader, never two.
      const uint32_t current = round;
      float* slots = reinterpret_cast<float*>(this + 1) + current % 2 * size * slot_size;
      const int64_t n = std::min(slot_size, count - offset);
      std::copy_n(x + offset, n, slots + rank * slot_size);
      barrier(current, size, timeout_s);
      std::copy_n(slots, n, x + offset);
      for (int64_t other = 1; other < size; ++other)
        for (int64_t i = 0; i < n; ++i) x[offset + i] += slots[other * slot_size + i];
    }
  }
};
