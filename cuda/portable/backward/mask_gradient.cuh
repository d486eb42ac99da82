// The gradient of a float attn_mask or of a bias by distance, for every kernel family.
#pragma once

#include "common/params.h"

namespace attnmux::portable {

void launch_mask_gradient_kernel(const BackwardParams& params, const Launch& launch);
void launch_distance_gradient_kernel(const BackwardParams& params, const Launch& launch);

// Fills whichever the call asks for. It reads `params.deltas`, so it comes after the prepare pass.
inline void launch_mask_gradient(const BackwardParams& params, const Launch& launch) {
  if constexpr (built::kBias) {
    if (params.grad_mask.data != nullptr) launch_mask_gradient_kernel(params, launch);
    if (params.grad_distances != nullptr) launch_distance_gradient_kernel(params, launch);
  }
}

}  // namespace attnmux::portable
