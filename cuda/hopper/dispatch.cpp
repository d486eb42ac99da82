// Picks the smallest built instance that holds a call's head dims.
#include <stdexcept>

#include "hopper/host.h"
#include "hopper_instances.h"

namespace attnmux {
namespace {

bool fits(const ForwardParams& params, ElementType element, int head_dim, int value_dim) {
  return params.element == element && params.query.width <= head_dim && params.value.width <= value_dim;
}

// A new thread has no current context until the runtime binds one, and the tensor-map encoder needs it.
void bind_context(const Launch& launch) { hopper::check(cudaSetDevice(launch.device), "selecting the device"); }

}  // namespace

void run_forward(const ForwardParams& params, const Launch& launch) {
  bind_context(launch);
#define ATTNMUX_TRY(Element, head_dim, value_dim)              \
  if (fits(params, ElementType::Element, head_dim, value_dim)) \
    return hopper::launch_forward<Element, head_dim, value_dim>(params, launch);
  ATTNMUX_FORWARD_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no hopper forward kernel was built for this dtype and these head dims");
}

void run_backward(const BackwardParams& params, const Launch& launch) {
  bind_context(launch);
#define ATTNMUX_TRY(Element, head_dim, value_dim)                      \
  if (fits(params.forward, ElementType::Element, head_dim, value_dim)) \
    return hopper::launch_backward<Element, head_dim, value_dim>(params, launch);
  ATTNMUX_BACKWARD_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no hopper backward kernel was built for this dtype and these head dims");
}

}  // namespace attnmux
