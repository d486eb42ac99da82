// Registers ops in the namespace ATTNMUX_OPS. Any number of files may.
#pragma once

#include <torch/csrc/stable/library.h>

// Ends the schema of an op that may need scratch memory. See CallScope.
#define ATTNMUX_WORKSPACE ", Tensor(z!)? workspace) -> int"

// One more level of macro, so that ATTNMUX_OPS expands before torch turns it into a string.
#define ATTNMUX_FRAGMENT(name, library) STABLE_TORCH_LIBRARY_FRAGMENT(name, library)
#define ATTNMUX_FRAGMENT_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)
