// The gradient of a float attn_mask, for every kernel family.
#pragma once

#include "common/params.h"

namespace attnmux::portable {

void launch_mask_gradient_kernel(const BackwardParams& params, const Launch& launch);

// Fills `params.grad_mask`, if there is one. It reads `params.deltas`, so it comes after the prepare pass.
inline void launch_mask_gradient(const BackwardParams& params, const Launch& launch) {
  if constexpr (built::kBias) launch_mask_gradient_kernel(params, launch);
}

}  // namespace attnmux::portable
