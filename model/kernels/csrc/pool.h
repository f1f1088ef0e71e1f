// Runs numbered tasks on a fixed set of threads. One task alone writes each output, so who runs it changes nothing.
#pragma once
#include <immintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

class Pool {
 public:
  explicit Pool(int threads) {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
  }

  ~Pool() {
    closing_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  // The caller takes tasks too, and waits only for those that were begun, never for a thread to wake.
  template <class Task>
  void run(int64_t count, const Task& task) {
    if (workers_.empty() || count < 2) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* t, int64_t i) { (*static_cast<const Task*>(t))(i); };
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    announce();
    drain();
    for (int spins = 0; unfinished_ > 0; ++spins) {
      if (spins < 2000) _mm_pause();
      else std::this_thread::yield();
    }
  }

 private:
  // Long enough to bridge the Python between two kernels, short enough to leave the cores to the other model's step.
  static constexpr std::chrono::microseconds kSpin{200};

  void announce() {
    ++round_;
    round_.notify_all();
  }

  void drain() {
    // A successful claim keeps run() from returning, so the fields read after it belong to the claimed round.
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void serve() {
    for (;;) {
      const uint32_t seen = round_;
      if (closing_) return;
      drain();
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (round_ == seen && std::chrono::steady_clock::now() < until) _mm_pause();
      round_.wait(seen);
    }
  }

  std::vector<std::thread> workers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint32_t> round_{0};
  std::atomic<bool> closing_{false};
};
