// Applies the band to a fragment of scores. `Map` is a fragment map (see arch/fragment_map.cuh).
#pragma once

#include "arch/intrinsics.cuh"
#include "common/masks/band.h"

namespace attnmux {

// A rectangle of the score matrix. Every lane of a warp passes the same one, so that branches on it are uniform.
struct ScoreBlock {
  int first_query, queries, first_key, keys;

  __device__ bool crosses_right_edge(const Band& band) const {
    return first_key + keys - 1 - first_query > band.highest;
  }
  __device__ bool crosses_left_edge(const Band& band) const {
    return built::kLocal && first_key - first_query - queries + 1 < band.lowest;
  }
  __device__ bool crosses_end(const Band& band) const { return first_key + keys > band.keys; }
  __device__ bool splits_last_pair(const Band& band) const { return band.keys % 2 != 0 && crosses_end(band); }
  __device__ bool needs_mask(const Band& band) const {
    return crosses_right_edge(band) | crosses_left_edge(band) | crosses_end(band);
  }
};

// Sets hidden scores to -inf. Each edge is a pass of its own, one comparison with a constant for each score, because
// most masked blocks cross only one.
template <typename Map>
__device__ __forceinline__ void mask_scores(float (&scores)[Map::kValues], const Band& band, const ScoreBlock& block) {
  const int key = block.first_key + Map::lane_key();
  const int distance = key - block.first_query - Map::lane_query();
  const auto hide = [&](auto is_hidden) {
#pragma unroll
    for (int i = 0; i < Map::kValues; ++i) {
      if (is_hidden(Map::query_offset(Map::query_slot(i)), Map::key_offset(i))) scores[i] = -INFINITY;
    }
  };
  if (block.crosses_right_edge(band)) {
    hide([limit = band.highest - distance](int query, int key) { return key - query > limit; });
  }
  if (block.crosses_left_edge(band)) {
    hide([limit = band.lowest - distance](int query, int key) { return key - query < limit; });
  }
  if (block.crosses_end(band)) {
    hide([limit = band.keys - key](int, int key) { return key >= limit; });
  }
}

}  // namespace attnmux
