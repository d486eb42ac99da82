// Reads the optional arguments of the ops with features.
#pragma once

#include "binding/dimensions.h"

namespace attnmux::binding {

struct FeatureArguments {
  const OptionalTensor &mask, &tile_bits, &distances, &slopes, &sinks, &rng_state, &query_offsets, &key_offsets,
      &mailbox;
  bool skips_outside, finds_max_logit;
  double dropout_p, softcap;
};

Features read_features(const Dimensions& dims, const Window& window, const FeatureArguments& arguments);

HeadValues read_head_values(const char* name, const Dimensions& dims, const Tensor& values, int64_t batch,
                            int64_t heads);

// A mask or its gradient. Only an axis of one is broadcast in a gradient.
MaskView read_mask(const Dimensions& dims, const Tensor& mask);

}  // namespace attnmux::binding
