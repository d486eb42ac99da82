// Backward for head dims above 256, whose dK and dV no block has registers for. Such a score takes so much arithmetic
// that a trip to memory costs it little. So the scores are cut into chunks of bounded size, and for each chunk one
// kernel writes P and dS (scores.cuh) and another makes the three gradients as plain products (products.cuh). Nothing
// is computed twice, and no sum is atomic.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "hopper/backward/staged/products.cuh"
#include "hopper/backward/staged/scores.cuh"
#include "hopper/host.h"

namespace attnmux::hopper {

constexpr int kDeltaWarps = 8;

// delta = rowsum(dO * O), less the gradient of the LSE. A warp takes a query.
template <typename Element>
__global__ void __launch_bounds__(kDeltaWarps* arch::kWarpSize) deltas_kernel(const BackwardParams params) {
  const TensorView& out = params.forward.out;
  const unsigned strips = ceil_div(out.length, kDeltaWarps), line = blockIdx.x / strips;
  const int query = blockIdx.x % strips * kDeltaWarps + arch::warp_index();
  if (query >= out.length) return;
  const auto row = [&](const TensorView& tensor) {
    return reinterpret_cast<const uint4*>(tensor.row(line / out.heads, line % out.heads, query));
  };
  float sum = 0.f;
  for (int chunk = arch::lane_index(); chunk < out.width / 8; chunk += arch::kWarpSize)
    sum = add_products<Element>(sum, row(out)[chunk], row(params.grad_out)[chunk]);
#pragma unroll
  for (int distance = 1; distance < arch::kWarpSize; distance *= 2) sum += arch::shuffle_xor(sum, distance);
  const int64_t place = int64_t(line) * out.length + query;
  const float grad_lse = params.grad_lse != nullptr ? params.grad_lse[place] : 0.f;
  params.deltas[place] = QueryTerms::of(params.forward.stats[place], sum, grad_lse, true).delta;
}

// An axis in equal pieces.
struct Cut {
  int length, size;

  static Cut of(int length, int most) { return {length, ceil_div(length, ceil_div(length, most))}; }
  int pieces() const { return ceil_div(length, size); }
  Range piece(int index) const { return {index * size, smaller((index + 1) * size, length)}; }

  // The pieces that hold these positions. With none there is still one, to write the zeros.
  Range holding(Range positions) const {
    return positions.size() > 0 ? positions.blocks(size * kStagedTile) : Range{0, 1};
  }
};

struct StagedCuts {
  // Their P and dS take 128 MiB, and keep every multiprocessor busy for about three blocks of products.
  static constexpr int kChunkTiles = 2048;

  Cut planes, members, query_tiles, key_tiles;

  static StagedCuts of(const ForwardParams& params) {
    StagedCuts cuts;
    cuts.members = Cut::of(params.query.heads / params.key.heads, kMostStagedTiles);
    cuts.query_tiles = Cut::of(ceil_div(params.band.queries, kStagedTile), kMostStagedTiles / cuts.members.size);
    const int rows = cuts.members.size * cuts.query_tiles.size;
    cuts.key_tiles = Cut::of(ceil_div(params.band.keys, kStagedTile), smaller(kChunkTiles / rows, kMostStagedTiles));
    cuts.planes = Cut::of(params.key.batch * params.key.heads, kChunkTiles / (rows * cuts.key_tiles.size));
    return cuts;
  }
};

template <typename Element, typename Tiles>
class StagedBackward {
  static_assert(kMostStagedTiles * kStagedTile <= kLongestSum<Element>);

 public:
  StagedBackward(const BackwardParams& params, const Launch& launch)
      : launch_(launch), cuts_(StagedCuts::of(params.forward)) {
    const ForwardParams& forward = params.forward;
    const int heads = cuts_.planes.size * cuts_.members.size, rows = cuts_.key_tiles.size * kStagedTile;
    const int64_t strip = int64_t(rows) * kStagedTile, head = strip * cuts_.query_tiles.size;
    const auto data = static_cast<uint16_t*>(launch.allocate(2 * heads * head * sizeof(uint16_t)));
    const TensorView scores{data, head, strip, kStagedTile, 2 * heads, cuts_.query_tiles.size, rows, kStagedTile};
    const auto map = [](const TensorView& tensor) { return tensor_map(tensor, 64, false); };
    const StagedArguments shared{
        map(forward.query),
        map(forward.key),
        map(forward.value),
        map(params.grad_out),
        map(scores),
        scores,
        {},
        forward.band,
        score_scale(forward),
        forward.key.heads,
        cuts_.members.length,
        ScoreChanges::of(forward, backward_mask_table(params, kStagedTile, kStagedTile, launch)),
        forward.features.dropout};
    scores_ = {shared, forward.stats, params.deltas, ceil_div(forward.key.width, kPanelColumns),
               ceil_div(forward.value.width, kPanelColumns)};

    // dQ is whole before the next piece of queries starts, and dK and dV before the next piece of planes.
    const bool keys_wait = cuts_.members.pieces() > 1 || cuts_.query_tiles.pieces() > 1;
    const int key_heads = keys_wait ? cuts_.planes.size : 0, query_heads = cuts_.key_tiles.pieces() > 1 ? heads : 0;
    const float keep_scale = Tiles::kFeatureSet == FeatureSet::Full ? forward.features.dropout.keep_scale : 1.f;
    query_ = product(StagedProduct::kQuery, params.grad_query, forward.scale, query_heads, cuts_.query_tiles.size);
    key_ = product(StagedProduct::kKey, params.grad_key, forward.scale, key_heads, cuts_.key_tiles.length);
    value_ = product(StagedProduct::kValue, params.grad_value, keep_scale, key_heads, cuts_.key_tiles.length);
  }

  void run() {
    const Band& band = scores_.band;
    const int last_members = cuts_.members.pieces() - 1;
    const int queries = cuts_.query_tiles.size * kStagedTile, keys = cuts_.key_tiles.size * kStagedTile;
    for (int planes = 0; planes < cuts_.planes.pieces(); ++planes) {
      for (int members = 0; members <= last_members; ++members) {
        for (int i = 0; i < cuts_.query_tiles.pieces(); ++i) {
          const Range across = cuts_.key_tiles.holding(band.keys_seen_by(i * queries, queries));
          for (int j = 0; j < cuts_.key_tiles.pieces(); ++j) {
            const Range down = cuts_.query_tiles.holding(band.queries_seeing(j * keys, keys));
            run_chunk({cuts_.planes.piece(planes), cuts_.members.piece(members), cuts_.query_tiles.piece(i),
                       cuts_.key_tiles.piece(j)},
                      Share::of(j, across, true, true), Share::of(i, down, members == 0, members == last_members));
          }
        }
      }
    }
  }

 private:
  // What a chunk is to the gradients of its queries, or of its keys.
  struct Share {
    bool exists, is_first, is_last;

    static Share of(int piece, Range pieces, bool may_be_first, bool may_be_last) {
      return {pieces.begin <= piece && piece < pieces.end, may_be_first && piece == pieces.begin,
              may_be_last && piece == pieces.end - 1};
    }
  };

  StagedProduct product(StagedProduct::Kind kind, const TensorView& result, float factor, int heads, int tiles) const {
    StagedProduct product{kind, result, factor};
    product.parts = ceil_div(result.width, kStagedColumns), product.summed_tiles = tiles;
    const size_t blocks = size_t(heads) * tiles * product.parts;
    product.sums = static_cast<float*>(launch_.allocate(blocks * kStagedConsumerWarps * StagedSums::kBytes));
    return product;
  }

  static StagedProduct in_chunk(StagedProduct product, Share share, int heads, Range tiles) {
    product.tiles = tiles.size(), product.blocks = share.exists ? heads * tiles.size() * product.parts : 0;
    product.is_first = share.is_first, product.is_last = share.is_last;
    product.first_summed = product.kind == StagedProduct::kQuery ? 0 : tiles.begin;
    return product;
  }

  void run_chunk(const StagedChunk& chunk, Share of_queries, Share of_keys) {
    scores_.chunk = chunk;
    StagedProductsArguments args{scores_,
                                 {in_chunk(query_, of_queries, chunk.heads(), chunk.query_tiles),
                                  in_chunk(key_, of_keys, chunk.planes.size(), chunk.key_tiles),
                                  in_chunk(value_, of_keys, chunk.planes.size(), chunk.key_tiles)}};
    if (chunk.members.size() * chunk.query_tiles.size() > chunk.key_tiles.size())
      std::swap(args.products[0], args.products[2]);
    const int blocks = args.products[0].blocks + args.products[1].blocks + args.products[2].blocks;
    if (blocks == 0) return;
    const int tiles = chunk.heads() * chunk.query_tiles.size() * chunk.key_tiles.size();
    launch_kernel<staged_scores_kernel<Element, Tiles>>(
        {smaller(tiles, device_facts(launch_.device).multiprocessors), kStagedThreads, sizeof(StagedScoresRing)},
        launch_, scores_);
    launch_kernel<staged_products_kernel<Element>>({blocks, kStagedThreads, sizeof(StagedProductsRing)}, launch_, args);
  }

  const Launch& launch_;
  const StagedCuts cuts_;
  StagedScoresArguments scores_;
  StagedProduct query_, key_, value_;
};

template <typename Element, typename Tiles>
void launch_staged_backward(BackwardParams params, const Launch& launch) {
  if (params.forward.features.is_packed())
    throw std::invalid_argument("attnmux: hopper has no backward for packed sequences above head dim 256");
  const TensorView& query = params.forward.query;
  const int64_t heads = int64_t(query.batch) * query.heads, blocks = heads * ceil_div(query.length, kDeltaWarps);
  if (blocks > INT_MAX) throw std::invalid_argument("attnmux: too many heads or tokens for one call");
  if (params.deltas == nullptr)
    params.deltas = static_cast<float*>(launch.allocate(heads * query.length * sizeof(float)));
  launch_kernel<deltas_kernel<Element>>({int(blocks), kDeltaWarps * arch::kWarpSize}, launch, params);
  StagedBackward<Element, Tiles>(params, launch).run();
  if constexpr (Tiles::kHasFeatures) portable::launch_mask_gradient(params, launch);
}

}  // namespace attnmux::hopper
