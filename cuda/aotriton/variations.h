// The launches that only varied calls have: the pre-passes, and the mask's gradient.
#pragma once

#include "aotriton/images.h"

namespace attnmux::aotriton {

// Fills `arguments.varied`, and runs the pre-passes that kernels which own queries need. It allocates before it
// launches, so a caller that has allocated the rest wastes no work on a rehearsal.
void prepare_variations(const Variant& variant, const ForwardParams& params, Arguments& arguments,
                        const Launch& launch);

// Turns the mask's table, if there is one, to the kernels that own keys. The lists by queries are lost.
void list_mask_by_keys(const Variant& variant, Arguments& arguments, const Launch& launch);

// Needs the deltas of `query_gradient`.
void fill_mask_gradient(const Variant& variant, const MaskView& grad_mask, Arguments& arguments, const Launch& launch);

}  // namespace attnmux::aotriton
