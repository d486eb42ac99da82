// Picks the smallest prefill instance that serves a call, among this library's own.
#include <stdexcept>

#include "common/host.h"
#include "instances.h"
#include "portable/serving/params.h"

namespace attnmux {

namespace ATTNMUX_KERNELS {
template <typename Element, int kHeadDim, int kValueDim>
void launch_prefill(const portable::PagedParams& params, const Launch& launch);
}

void portable::run_prefill(const PagedParams& params, const Launch& launch) {
  const Cache& cache = params.cache;
  if (params.mask.data != nullptr && !prefill_takes_mask(larger(cache.key.width, cache.value.width)))
    throw std::invalid_argument("attnmux: only the prefill kernels for head dims above 256 take an attn_mask");
  bind_context(launch);
#define ATTNMUX_TRY(Element, head_dim, value_dim)                                                            \
  if (params.query.type == Scalar::Element && cache.key.width <= head_dim && cache.value.width <= value_dim) \
    return ATTNMUX_KERNELS::launch_prefill<Element, head_dim, value_dim>(params, launch);
  ATTNMUX_PREFILL_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no prefill kernel was built for this dtype and these head dims");
}

}  // namespace attnmux
