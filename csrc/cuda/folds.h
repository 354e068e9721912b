// The folds on a GPU, free of PyTorch. Each only enqueues work on the stream.
#pragma once

#include "core/accuracy.h"
#include "core/problem.h"
#include "core/summary.h"
#include "cuda/tuning.h"

namespace torchclose::cuda {

struct Gpu {
  void* stream;
  int max_blocks;
  int threads = kThreads;  // a power of two, and no more than kThreads
  int64_t max_piece = kMaxPiece;

  // With a thread for each of `count` things, as far as the grid goes.
  int blocks_for(int64_t count) const {
    return static_cast<int>(smaller<int64_t>(divide_up(count, threads), max_blocks));
  }
};

void all_close(const Problem& problem, const Gpu& gpu, bool* result);

void write_mask(const Problem& problem, const Gpu& gpu, bool* mask);

// `scratch` has room for 1 + gpu.max_blocks records; the first receives the result.
void make_record(const Problem& problem, const Gpu& gpu, Record* scratch, SummaryTarget summary);

// Adds to cells that the caller has zeroed. No input is on the host.
void measure_accuracy(const accuracy::Problem& problem, const Gpu& gpu, accuracy::Totals* cells);

}  // namespace torchclose::cuda
