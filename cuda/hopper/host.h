// Host services for the Hopper launchers.
#pragma once

#include "arch/tma.cuh"
#include "common/host.h"

namespace attnmux::hopper {

// A map whose box is `box_rows` rows of one 64-column panel, for each of `box_heads` heads.
// A packed view comes from `ending_at_offsets`.
arch::TensorMap tensor_map(const TensorView& tensor, int box_rows, bool is_packed, int box_heads = 1);

}  // namespace attnmux::hopper
