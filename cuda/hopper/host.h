// Host services for the Hopper launchers.
#pragma once

#include <cuda.h>

#include "common/host.h"

namespace attnmux::hopper {

// A map whose box is `box_rows` rows of one 64-column panel.
CUtensorMap tensor_map(const TensorView& tensor, int box_rows);

// A device counter that is zero when the next kernel on the stream starts. That kernel must leave it at zero.
unsigned* ticket_counter(const Launch& launch);

}  // namespace attnmux::hopper
