// Every constant that shapes a launch.
#pragma once

#include <cstdint>

namespace torchclose::cuda {

inline constexpr int kThreads = 256;

// The least that must fit on a multiprocessor. Left to choose, ptxas spills to fit more.
inline constexpr int kResidentBlocks = 2;
inline constexpr int kDenseVerdictResidentBlocks = 3;

// Several waves of resident blocks, so that the last wave's stragglers cost little.
inline constexpr int kVerdictBlocksPerMultiprocessor = 32;
// One wave, since a block is slow until it has seen the maxima of many pairs.
inline constexpr int kRecordBlocksPerMultiprocessor = kResidentBlocks;

// Packs that a thread has in flight for each operand.
inline constexpr int kDenseLoads = 4;
inline constexpr int kStridedLoads = 2;

// Pairs for each thread that set the ceilings of compare before a dense walk.
inline constexpr int kDenseSamples = 2;

// A tile is eight packs wide, so that each of its rows fills whole sectors.
inline constexpr int kTileWidthBits = 3;

// Aligning a row costs it one more pack, which pays from this many on.
inline constexpr int kLeastRaggedPacks = 4;

// Up to this many steps, one block is quicker than a second launch to set the result.
inline constexpr int64_t kMaxStepsAlone = 4;

// Each look at the result costs a block a barrier and a trip to L2, so allclose looks rarely.
inline constexpr int kStepsPerPoll = 8;

// A power of two. It bounds both the length of a sum in float and the time with stale ceilings.
inline constexpr int kStepsPerMeeting = 8;
// The profile's threads are few and their strips long, since each strip may end in atomic sums.
inline constexpr int kProfileBlocksPerMultiprocessor = kResidentBlocks;
inline constexpr int64_t kShortestStrip = 16;
inline constexpr int64_t kLongestStrip = 256;
inline constexpr int kStripLoads = 4;

// So many runs' loads are in flight, and their totals fill two thirds of a block's shared memory.
inline constexpr int kAccuracyRuns = 4;
inline constexpr int kAccuracyBlocksPerMultiprocessor = 2 * kResidentBlocks;

// The fast division of a strided piece holds below 2^31.
inline constexpr int64_t kMaxPiece = INT32_MAX;
inline constexpr int kMaxPieceDims = 16;

}  // namespace torchclose::cuda
