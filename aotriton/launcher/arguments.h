// Every value that a Triton kernel may take. An image's manifest entry picks its own by name, in its own order.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "common/params.h"

namespace attnmux::aotriton {

// A MaskView, with a pointer for each type. At most one is not null.
struct MaskArguments {
  void *bools, *elements, *floats;
  int64_t batch_stride, head_stride, query_stride;
  int key_stride;
};

// Only the kernels with features take these.
struct FeatureArguments {
  MaskArguments mask;
  struct {  // see aotriton/kernels/masks.py
    int *covers, *lists;
    uint8_t* has_zero;  // for each row of a float mask
    int* findings;      // see aotriton/kernels/score_bound.py; null unless the scores are bounded
    float lowest;
    int64_t cells;
    int heads, query_cells, key_cells;
  } table;
  struct {
    const void *query_offsets, *key_offsets;
    int *query_bounds, *key_bounds;  // see aotriton/kernels/offsets.py
    int64_t* mailbox;
    int is_int64, sequences, left, right, bottom_right;
  } packing;
  HeadValues slopes;
  Dropout dropout;
  const float* sinks;
  float softcap, inverse_softcap;
  int batch, diagonal;
};

struct Arguments {
  TensorView query, key, value, out, grad_out, grad_query, grad_key, grad_value;
  struct {
    const RowStats* stats;
    const float* grad_lse;
    int heads, group, queries, keys, lowest, highest;
    float scale;
  } call;
  struct {
    TensorView query, key, value, out;
    float* lse;
  } tangents;
  struct {
    float *deltas, *biases;  // `stride` for each query head
    int* is_huge;            // one for each KV head
    int64_t stride;
  } handover;
  struct {
    int64_t first_program;
    int tiles, parts, heads_together;
    int first_head, first_tile;  // of the stage's box, if there is one
  } grid;
  struct {
    float* carry;
    int index;  // -1 when the sums are not cut
    int begin, end, first_head, end_head;
  } chunk;
  struct {  // of a chunk, among the programs of one tile. Each has a carry of its own.
    int count, length;
    int runs, heads;  // a tile of keys has so many runs of queries, for each share of so many heads
    int gathered;     // carries, by a launch that only adds them up
    int64_t carry_stride;
  } splits;
  struct {                                      // see aotriton/kernels/stage.py
    float *scores, *grad_scores, *grad_biases;  // Q K^T, or else P and two gradients, which only a softcap sets apart
    uint8_t* is_written;                        // for each tile
    int first_head, heads;                      // across the batch
    int first_query_tile, query_tiles, first_key_tile, key_tiles;
    float keep_scale;
  } stage;
  FeatureArguments features;
  MaskArguments grad_mask;
  // Triton appends these to every kernel. The build checks that ours need neither.
  void *global_scratch, *profile_scratch;
};

constexpr size_t kMostArguments = 128;

// Offsets into Arguments, from a list such as "query.data:pointer call.scale:fp32". Throws on a name or type not here.
std::vector<size_t> argument_offsets(const std::string& layout);

}  // namespace attnmux::aotriton
