// Cuts the scores into boxes that fit the stage (aotriton/kernels/stage.py), and launches what fills and empties it.
#pragma once

#include <functional>

#include "images.h"

namespace attnmux::aotriton {

// Packed sequences never use a stage: the host does not know their lengths, and so could not bound a box.
bool has_staged_backward(const ImageSet& image_set, const ForwardParams& params);

// The image that fills forward's stage, or null if the call is better without one.
const Image* forward_stage_scores(const ImageSet& image_set, const ForwardParams& params, int device);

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

// `image_set` is the call's, and `plain` has the products. Needs `arguments.handover`, and runs the features'
// pre-passes.
void run_staged_backward(const ImageSet& image_set, const ImageSet& plain, const BackwardParams& params,
                         Arguments& arguments, const Launch& launch);

}  // namespace attnmux::aotriton
