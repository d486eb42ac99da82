// Cuts the scores into boxes that fit the stage (aotriton/kernels/stage.py), and launches what fills and empties it.
#pragma once

#include <functional>

#include "images.h"

namespace attnmux::aotriton {

// The image that fills the stage, or null if the call has no use for one. A box of packed sequences cannot be bounded
// on the host, which does not know their lengths.
const Image* find_stage_scores(const ImageSet& image_set, const ForwardParams& params);

class ForwardStage {
 public:
  // No launch of forward takes more than `most_keys`. Allocates, and fills in `arguments.stage`.
  ForwardStage(const Image& scores, const ForwardParams& params, int most_keys, Arguments& arguments,
               const Launch& launch);

  // Stages the scores of the keys of `arguments.chunk`, and calls `attend` for each box.
  void run(Arguments& arguments, const Launch& launch, const std::function<void()>& attend) const;

 private:
  const Image& scores_;
  const Band band_;
  const int heads_;  // across the batch
  int box_heads_, box_query_tiles_;
};

// `image_set` is the call's, and `plain` has the products. Needs `arguments.handover`, and runs the features' pre-passes.
void run_staged_backward(const ImageSet& image_set, const ImageSet& plain, const BackwardParams& params,
                         Arguments& arguments, const Launch& launch);

}  // namespace attnmux::aotriton
