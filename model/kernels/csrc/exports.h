// This is the C interface that library.py calls. reference/ documents each kernel. Activations are dense float32.
#pragma once
#include "all_reduce.h"
#include "attention.h"
#include "choose.h"
#include "cuts.h"
#include "experts.h"
#include "kernel.h"
#include "linear.h"
#include "lora.h"
#include "recurrent.h"
#include "rowwise.h"

namespace kernels {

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

EXPORT(all_reduce)
EXPORT(replay)
