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
  explicit Pool(int threads) : shares_(threads) {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i); });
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
    unfinished_ = count;
    const int64_t threads = shares_.size();
    for (int64_t i = 0; i < threads; ++i)
      shares_[i].left = Range{int32_t(count * i / threads), int32_t(count * (i + 1) / threads)};
    announce();
    drain(0);
    for (int spins = 0; unfinished_ > 0; ++spins) {
      if (spins < 2000) _mm_pause();
      else std::this_thread::yield();
    }
  }

 private:
  // Long enough to bridge the Python between two kernels, short enough to leave the cores to the other model's step.
  static constexpr std::chrono::microseconds kSpin{200};

  struct alignas(8) Range { int32_t begin, end; };
  struct alignas(64) Share { std::atomic<Range> left{}; };

  void announce() {
    ++round_;
    round_.notify_all();
  }

  // A thread takes its own share in order, so that it reads one long stream. Then it takes the ends of the others'.
  void drain(size_t own) {
    int64_t done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      std::atomic<Range>& share = shares_[(own + i) % shares_.size()].left;
      for (Range left = share; left.begin < left.end;) {
        const Range rest = i ? Range{left.begin, left.end - 1} : Range{left.begin + 1, left.end};
        // A successful claim keeps run() from returning, so the fields read after it belong to the claimed round.
        if (!share.compare_exchange_weak(left, rest)) continue;
        call_(task_, i ? rest.end : left.begin);
        ++done;
        left = rest;
      }
    }
    if (done) unfinished_ -= done;
  }

  void serve(size_t own) {
    for (;;) {
      const uint32_t seen = round_;
      if (closing_) return;
      drain(own);
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (round_ == seen && std::chrono::steady_clock::now() < until) _mm_pause();
      round_.wait(seen);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint32_t> round_{0};
  std::atomic<bool> closing_{false};
};
