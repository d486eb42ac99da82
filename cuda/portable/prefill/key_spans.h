// Lets the kernels for a cache read packed sequences: each has the whole tensor for its one page, and its two key
// offsets for its left padding and its length.
#pragma once

#include "portable/serving/params.h"

namespace attnmux::portable {

// Launches a kernel that finds those, and reports bad offsets of either kind. A sequence with a bad key offset gets a
// bad length, and so NaN. The kernels that follow would report that as a length, so they get a mailbox that nobody
// reads.
void span_packed_keys(PagedParams& params, const Array<1>& key_offsets, const Launch& launch);

}  // namespace attnmux::portable
