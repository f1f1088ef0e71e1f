// A Pool runs numbered tasks on a fixed set of threads, with work stealing. Each output is written by one task, so the
// results do not depend on which thread runs it.
#pragma once
#include <immintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

class Pool {
 public:
  explicit Pool(int threads) : queues_(threads) {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { worker_loop(i); });
  }

  ~Pool() {
    closing_ = true;
    wake_workers();
    for (auto& worker : workers_) worker.join();
  }

  // Runs task(0) to task(count - 1). The caller runs tasks too, and never waits for a sleeping thread to wake.
  template <class Task>
  void run(int64_t count, const Task& task) {
    if (workers_.empty() || count < 2) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* t, int64_t i) { (*static_cast<const Task*>(t))(i); };
    unfinished_ = count;
    const int64_t threads = queues_.size();
    for (int64_t i = 0; i < threads; ++i)
      queues_[i].remaining = Range{int32_t(count * i / threads), int32_t(count * (i + 1) / threads)};
    wake_workers();
    drain(0);
    for (int spins = 0; unfinished_ > 0; ++spins) {
      if (spins < 2000) _mm_pause();
      else std::this_thread::yield();
    }
  }

 private:
  // An idle thread spins this long before it sleeps. That covers the Python between two kernels, yet soon frees the
  // cores for the other model's step.
  static constexpr std::chrono::microseconds kSpin{200};

  struct alignas(8) Range { int32_t begin, end; };
  struct alignas(64) Queue { std::atomic<Range> remaining{}; };

  void wake_workers() {
    ++round_;
    round_.notify_all();
  }

  // A thread runs its own queue in order, so that it reads one long stream. Then it steals from the back of the others.
  void drain(size_t thread) {
    int64_t done = 0;
    for (size_t i = 0; i < queues_.size(); ++i) {
      std::atomic<Range>& queue = queues_[(thread + i) % queues_.size()].remaining;
      for (Range remaining = queue; remaining.begin < remaining.end;) {
        const Range rest = i ? Range{remaining.begin, remaining.end - 1} : Range{remaining.begin + 1, remaining.end};
        // A successful claim keeps run() from returning, so the fields read after it belong to the claimed round.
        if (!queue.compare_exchange_weak(remaining, rest)) continue;
        call_(task_, i ? rest.end : remaining.begin);
        ++done;
        remaining = rest;
      }
    }
    if (done) unfinished_ -= done;
  }

  void worker_loop(size_t thread) {
    for (;;) {
      const uint32_t seen = round_;
      if (closing_) return;
      drain(thread);
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (round_ == seen && std::chrono::steady_clock::now() < until) _mm_pause();
      round_.wait(seen);
    }
  }

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint32_t> round_{0};
  std::atomic<bool> closing_{false};
};
