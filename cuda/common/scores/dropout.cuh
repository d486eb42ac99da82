// The dropout mask over a fragment map (see arch/fragment_map.cuh). attnmux/backends/_math/dropout.py defines it.
//
// Whatever the map, lane l draws the l'th eight scores of each 16x16 square of the warp's fragment, and packs four
// squares into a word. Lanes then fetch the words that hold their own scores, so no draw is made twice. That relies on
// a map's lane parts and offsets having no bits in common below 16.
#pragma once

#include "arch/intrinsics.cuh"
#include "common/masks/mask.cuh"

namespace attnmux {

__device__ __forceinline__ uint4 philox(uint4 counter, uint64_t seed) {
  uint32_t low = seed, high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 7; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint2 first = arch::wide_product(counter.x, 0xD2511F53), second = arch::wide_product(counter.z, 0xCD9E8D57);
    counter = make_uint4(second.y ^ counter.y ^ low, second.x, first.y ^ counter.w ^ high, first.x);
  }
  return counter;
}

// The generator of one head. Making one reads memory, which is slow while products run.
class DropoutStream {
 public:
  DropoutStream() = default;

  // `batch` is Sequence::index.
  __device__ __forceinline__ DropoutStream(const Dropout& dropout, int batch, int head)
      : seed_(dropout.state[0]), head_(head + uint32_t(dropout.state[1])), batch_(batch + (dropout.state[1] >> 32)) {}

  // This lane's eight draws in the square that lies `across` and `down` from the one with this query and key.
  __device__ __forceinline__ uint4 draw(unsigned query, unsigned key, int across, int down) const {
    const unsigned lane = arch::lane_index() % 32;
    return philox(make_uint4((key / 16 + across) * 4 + lane % 4, (query / 16 + down) * 8 + lane / 4, head_, batch_),
                  seed_);
  }

 private:
  uint64_t seed_;
  uint32_t head_, batch_;
};

// The short way for a map whose lanes hold the very scores that they draw, rounded in pairs: arch::QueriesAsRows, from
// a multiple of 16 keys. If everything is dropped this keeps everything, and the scale of 0 does the rest.
template <typename Map>
__device__ __forceinline__ void drop_own_pairs(uint32_t (&pairs)[Map::kValues / 2], const Dropout& dropout,
                                               const DropoutStream& stream, const ScoreBlock& block) {
  const uint32_t threshold = dropout.threshold << 16;
#pragma unroll
  for (int square = 0; square < Map::kValues / 8; ++square) {
    const uint4 random = stream.draw(block.first_query + Map::lane_query(), block.first_key, square, 0);
    const uint32_t by_pair[] = {random.x, random.z, random.y, random.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (by_pair[i] << 16 < threshold) pairs[4 * square + i] &= 0xffff0000;
      if (by_pair[i] < threshold) pairs[4 * square + i] &= 0xffff;
    }
  }
}

// Which of a lane's scores dropout keeps: all, until `draw`. A fragment starts on a multiple of 16 queries and of
// kKeyAlignment keys, which may be 8 only for one row of up to three squares and a half.
template <typename Map, int kKeyAlignment = 16>
class KeptScores {
  static constexpr bool kMayStartHalfway = kKeyAlignment % 16 != 0;
  static constexpr int kSquaresAcross = (Map::key_offset(Map::kValues - 1) + (kMayStartHalfway ? 8 : 0)) / 16 + 1;
  static constexpr int kSquares = kSquaresAcross * (Map::query_offset(Map::kQueries - 1) / 16 + 1);
  static constexpr int kWords = ceil_div(kSquares, 4);
  static_assert(!kMayStartHalfway || (kWords == 1 && kSquares == kSquaresAcross));

 public:
  __device__ __forceinline__ KeptScores() {
    for_each_word([](uint32_t& word, int, int) { word = ~0u; });
  }

  __device__ __forceinline__ void draw(const Dropout& dropout, int batch, int head, const ScoreBlock& block) {
    const DropoutStream stream(dropout, batch, head);
    const unsigned query = block.first_query + Map::lane_query(), key = block.first_key + Map::lane_key();
    // Two 16-bit comparisons at once: the low 15 bits by a subtraction that cannot borrow, then the top ones.
    constexpr uint32_t kTops = 0x80008000;
    const uint32_t low_threshold = (dropout.threshold & 0x7fff) * 0x10001, high_threshold = dropout.threshold << 16;
    const uint32_t needs_top = int(high_threshold) >> 31, tops = dropout.threshold >> 16 ? 0 : kTops;
    uint32_t drawn[kWords] = {};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const uint4 random = stream.draw(query, key, square % kSquaresAcross, square / kSquaresAcross);
      const uint32_t by_bit[] = {random.x, random.z, random.y, random.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t is_low_enough = (by_bit[i] | kTops) - low_threshold;
        const uint32_t is_kept = (by_bit[i] & is_low_enough) | (~needs_top & (by_bit[i] | is_low_enough));
        drawn[square / 4] = drawn[square / 4] >> 1 | (is_kept & tops);
      }
    }
    drawn[kWords - 1] >>= 4 * (4 * kWords - kSquares);
    const int source = lane_of(query, key), shift = bit_of(query, key);
    for_each_word([&](uint32_t& word, int index, int lane_offset) {
      word = arch::shuffle(drawn[index], source + lane_offset) >> shift;
    });
  }

  // For a second use. The compiler would otherwise keep the outcome of every test until then, at three instructions
  // each.
  __device__ __forceinline__ KeptScores unrelated_copy() const {
    KeptScores copy = *this;
    copy.for_each_word([](uint32_t& word, int, int) { word = arch::not_hoisted(word); });
    return copy;
  }

  __device__ __forceinline__ bool keeps(int i) const { return word_of(i) >> place_of(i) & 1; }

  __device__ __forceinline__ void drop(float (&values)[Map::kValues]) const {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) values[i] = keeps(i) ? values[i] : 0.f;
  }

 private:
  // The lane that draws a score, and its bit among those of its square.
  static __device__ constexpr int lane_of(unsigned query, unsigned key) { return query % 8 * 4 + key % 8 / 2; }
  static __device__ constexpr int bit_of(unsigned query, unsigned key) {
    return key % 2 * 16 + key / 8 % 2 * 2 + query / 8 % 2;
  }

  static __device__ constexpr int query_of(int i) { return Map::query_offset(Map::query_slot(i)); }
  static __device__ constexpr int square_of(int i) {
    return query_of(i) / 16 * kSquaresAcross + Map::key_offset(i) / 16;
  }
  static __device__ constexpr int place_of(int i) {
    return square_of(i) % 4 * 4 + bit_of(query_of(i), Map::key_offset(i));
  }
  static __device__ constexpr uint32_t lane_offsets() {
    uint32_t used = 0;
    for (int i = 0; i < Map::kValues; ++i) used |= 1u << lane_of(query_of(i), Map::key_offset(i));
    return used;
  }

  __device__ __forceinline__ uint32_t word_of(int i) const {
    return words_[square_of(i) / 4][lane_of(query_of(i), Map::key_offset(i))];
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_word(Visit visit) {
    constexpr uint32_t kUsed = lane_offsets();
#pragma unroll
    for (int i = 0; i < kWords * 32; ++i) {
      if (kUsed >> i % 32 & 1) visit(words_[i / 32][i % 32], i / 32, i % 32);
    }
  }

  uint32_t words_[kWords][32];  // by the drawing lane's offset; only the one to four that are used take registers
};

}  // namespace attnmux
