// Refuses what a slim build has left out. Python never asks for it; a kernel that was asked would ignore it.
#pragma once

#include "binding/operand.h"
#include "common/built.h"

namespace attnmux::binding {

inline void expect_built(bool is_built, bool is_asked_for, const char* flag) {
  STD_TORCH_CHECK(is_built || !is_asked_for, "attnmux: this library was built with ", flag, " disabled");
}

}  // namespace attnmux::binding
