// Every constant that shapes a launch.
#pragma once

#include <cstdint>

namespace torchclose::cuda {

inline constexpr int kThreads = 256;

// The least that must fit on a multiprocessor. Left to choose, ptxas spills to fit more.
inline constexpr int kVerdictResidentBlocks = 3;
inline constexpr int kRecordResidentBlocks = 2;

// Values of two doubles take more registers, and a pack of bytes widened to doubles takes most.
template <class Fold, class Value, int kPack = 1>
inline constexpr int kResidentBlocks = kPack * sizeof(Value) > 64
                                           ? 1
                                           : Fold::kResidentBlocks - (sizeof(Value) > 8 ? 1 : 0);

// Several waves of resident blocks, so that the last wave's stragglers cost little.
inline constexpr int kVerdictBlocksPerMultiprocessor = 32;
// One wave. A thread is slow whenever it must raise its required_atol, which grows rarer the more
// pairs it has seen.
inline constexpr int kRecordBlocksPerMultiprocessor = kRecordResidentBlocks;

// Loads that a thread has in flight for each operand. compare needs its registers for the record.
inline constexpr int kVerdictLoads = 4;
inline constexpr int kRecordLoads = 2;
inline constexpr int kStridedLoads = 4;

// Up to this many steps, one block is quicker than a second launch to set the result.
inline constexpr int64_t kMaxStepsAlone = 4;

// Each look at the result costs a block a barrier and a trip to L2, so allclose looks rarely.
inline constexpr int kStepsPerPoll = 8;

// The fast division of a strided piece holds below 2^31.
inline constexpr int64_t kMaxPiece = INT32_MAX;
inline constexpr int kMaxPieceDims = 16;

}  // namespace torchclose::cuda
