// Causal attention and windows arrive as one integer, because each argument of an op costs host time.
#pragma once

#include "binding/slim.h"
#include "common/masks/band.h"

namespace attnmux::binding {

// From its lowest bit: 31 bits for the left side and 31 for the right, each 0 if open or else one more than its reach,
// and one for `bottom_right`.
inline Window read_window(int64_t band) {
  const auto side = [band](int bit) { return (band >> bit & ((int64_t(1) << 31) - 1)) - 1; };
  const int64_t left = side(0), right = side(31);
  expect_built(built::kLocal, left >= 0 || right > 0, "local");
  return Window::of(left, right, band >> 62 & 1);
}

}  // namespace attnmux::binding
