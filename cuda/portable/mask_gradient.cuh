// The gradient of a float attn_mask, for every kernel family.
#pragma once

#include "common/params.h"

namespace attnmux::portable {

// Fills `params.grad_mask`, if there is one. It reads `params.deltas`, so it comes after the prepare pass.
void launch_mask_gradient(const BackwardParams& params, const Launch& launch);

}  // namespace attnmux::portable
