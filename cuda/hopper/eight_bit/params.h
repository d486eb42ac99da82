// What the binding hands to the 8-bit forward.
#pragma once

#include "common/params.h"

namespace attnmux::hopper {

struct HeadScales {
  HeadValues of_head;  // may be absent
  float factor;
};

struct EightBitParams {
  // With `is_fp8`, two entries of the query, key and value pass for one element. The output has `forward.element`.
  ForwardParams forward;
  bool is_fp8;
  HeadScales score_scales, value_scales;  // of fp8 operands
};

void run_eight_bit(const EightBitParams& params, const Launch& launch);

}  // namespace attnmux::hopper
