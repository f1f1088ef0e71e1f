// This is the C interface that library.py calls. reference/ documents each kernel. Activations are dense float32.
#pragma once
#include "all_reduce.h"
#include "attention.h"
#include "choose.h"
#include "experts.h"
#include "kernel.h"
#include "linear.h"
#include "lora.h"
#include "recurrent.h"
#include "rowwise.h"

namespace kernels {

// keys is [row][2]. A row whose key is negative gets no noise.
void choose(Pool& pool, const float* scores, const int64_t* keys, Choice* choices, int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    choices[row] = choose_in_row(scores + row * width, width, keys[2 * row] < 0 ? nullptr : keys + 2 * row);
  });
}

void all_reduce(Pool&, SharedReduce* shared, float* x, int64_t count, int64_t rank, int64_t size, int64_t slot_size,
                double timeout_s) {
  shared->all_reduce(x, count, rank, size, slot_size, timeout_s);
}

// Repeats the calls on a tape, which holds for each the kernel's address, its number of arguments, and the arguments.
void replay(Pool& pool, const uint64_t* tape, int64_t length) {
  for (const uint64_t* end = tape + length; tape < end; tape += 2 + tape[1])
    std::bit_cast<void (*)(Pool*, const uint64_t*)>(tape[0])(&pool, tape + 2);
}

}  // namespace kernels

extern "C" {

Pool* pool_open(int64_t threads) { return new Pool(threads); }
void pool_close(Pool* pool) { delete pool; }
int64_t panel_width() { return kPanel; }
int64_t stripe_width() { return kStripe; }
}

EXPORT(choose)
EXPORT(all_reduce)
EXPORT(replay)
