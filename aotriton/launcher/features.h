// The launches that only calls with features have: the pre-passes, and the mask's gradient.
#pragma once

#include "images.h"

namespace attnmux::aotriton {

// Fills `arguments.features`, and runs the pre-passes that kernels which own queries need. It allocates before it
// launches, so a caller that has allocated the rest wastes no work on a rehearsal.
void prepare_features(const ImageSet& image_set, const ForwardParams& params, Arguments& arguments,
                      const Launch& launch);

// Turns the mask's table, if there is one, to the kernels that own keys. The lists by queries are lost.
void list_mask_by_keys(const ImageSet& image_set, Arguments& arguments, const Launch& launch);

// Has `query_gradient` store its dS as the mask's gradient, if that is all there is to it. Returns whether it will.
bool take_mask_gradient_from_scores(const BackwardParams& params, Arguments& arguments, const Launch& launch);

// Needs the deltas of `query_gradient`.
void fill_mask_gradient(const ImageSet& image_set, const MaskView& grad_mask, Arguments& arguments,
                        const Launch& launch);

// The same in two steps, of which the second follows each box of a stage. The gradient must have no gaps.
void clear_mask_gradient(const MaskView& grad_mask, Arguments& arguments, const Launch& launch);
void add_staged_mask_gradient(const ImageSet& image_set, Arguments& arguments, const Launch& launch);

}  // namespace attnmux::aotriton
