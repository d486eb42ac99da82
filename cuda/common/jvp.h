// What the binding hands to the forward-mode derivative, which only aotriton's library has.
#pragma once

#include "common/params.h"

namespace attnmux {

struct JvpParams {
  ForwardParams forward;                                 // plain, and with statistics
  TensorView tangent_query, tangent_key, tangent_value;  // one that is not given has a width of 0
  TensorView tangent_out;
  float* tangent_lse;  // contiguous (batch, heads, queries)
};

// Throws on failure.
void run_jvp(const JvpParams& params, const Launch& launch);

}  // namespace attnmux
