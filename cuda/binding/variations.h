// Reads the optional arguments of the varied ops.
#pragma once

#include "binding/dimensions.h"

namespace attnmux::binding {

struct VariedArguments {
  const OptionalTensor &mask, &slopes, &sinks, &rng_state, &query_offsets, &key_offsets, &mailbox;
  bool skips_outside;
  double dropout_p, softcap;
};

Variations read_variations(const Dimensions& dims, const Window& window, const VariedArguments& arguments);

// A mask or its gradient. Only an axis of one is broadcast in a gradient.
MaskView read_mask(const Dimensions& dims, const Tensor& mask);

}  // namespace attnmux::binding
