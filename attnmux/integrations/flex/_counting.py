"""An op that tells `record` of a compiled call which went to torch's Flex."""

import torch
from torch import Tensor

from attnmux.dispatch.ops.library import TAGS, library
from attnmux.dispatch.planning import record

NAME = "flex"  # of torch's Flex, in `explain_flex` and `record`

# A compiler drops an op whose result is unused, and merges twins. So Flex takes its counts from this one, and the query
# tells one layer's from another's.
library.define("count_flex(Tensor counts, Tensor query) -> Tensor", tags=TAGS)
counted = torch.ops.attnmux.count_flex.default


def _count(counts: Tensor, query: Tensor) -> Tensor:
    record.count(NAME)
    return counts.clone()


library.impl("count_flex", _count, "CompositeExplicitAutograd")
torch.library.register_fake(counted, lambda counts, query: torch.empty_like(counts), lib=library)
