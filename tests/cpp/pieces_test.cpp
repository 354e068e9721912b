#include "cuda/pieces.h"

#include <gtest/gtest.h>

#include <random>

namespace torchclose::cuda {
namespace {

TEST(Divider, MatchesDivisionBelowTwoToThe31) {
  std::mt19937 random(0);
  for (int round = 0; round < 200000; ++round) {
    const uint32_t divisor = larger<uint32_t>(random() >> (1 + round % 31), 1);
    const uint32_t multiple = INT32_MAX / divisor * divisor;
    for (const uint32_t n :
         {0U, divisor - 1, divisor, multiple - 1, multiple, uint32_t{INT32_MAX}}) {
      ASSERT_EQ(Divider::by(divisor).quotient(n), n / divisor) << n << " / " << divisor;
    }
  }
}

TEST(Pieces, CoverFiveBillionElementsWithOffsetsThatFit) {
  const Problem problem{{}, {}, {}, 2, {{100000, {50000, 1, 1}}, {50000, {1, 0, 100000}}}};
  int64_t covered = 0;
  int64_t last_position = 0;
  for_each_piece(problem, kMaxPiece, {}, [&](const Piece& piece) {
    int64_t last_offset = 0;
    int64_t position = piece.origin.out;
    for (int d = 0; d < piece.ndim; ++d) {
      last_offset += int64_t{piece.dims[d].size.divisor - 1} * piece.dims[d].a_stride;
      position += (piece.dims[d].size.divisor - 1) * piece.dims[d].out_stride;
    }
    EXPECT_LE(last_offset, INT32_MAX);
    covered += piece.numel;
    last_position = larger(last_position, position);
  });
  EXPECT_EQ(covered, 5000000000);
  EXPECT_EQ(last_position, 4999999999);
}

}  // namespace
}  // namespace torchclose::cuda
