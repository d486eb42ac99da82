// Picks the smallest and plainest built instance that serves a call. The build writes instances.h for each library.
#include <stdexcept>

#include "common/host.h"
#include "instances.h"

namespace attnmux {

namespace ATTNMUX_KERNELS {
// The build instantiates these once for each row of the instance table.
template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_forward(const ForwardParams& params, const Launch& launch);
template <typename Element, int kHeadDim, int kValueDim, FeatureSet kFeatureSet>
void launch_backward(const BackwardParams& params, const Launch& launch);
}  // namespace ATTNMUX_KERNELS

namespace {

bool fits(const ForwardParams& params, ElementType element, int head_dim, int value_dim, FeatureSet feature_set) {
  const bool may_find_max_logit =
      feature_set == FeatureSet::Full ||
      (feature_set == FeatureSet::Plain &&
       ATTNMUX_KERNELS::has_plain_max_logit(element == ElementType::BFloat16, head_dim, value_dim));
  if (params.features.finds_max_logit && !may_find_max_logit) return false;
  return params.element == element && params.query.width <= head_dim && params.value.width <= value_dim &&
         params.features.feature_set() <= feature_set;
}

// Without uneven_k, kernels read whole rows of their own width.
void expect_even_dims(const ForwardParams& params) {
  if (built::kUnevenK) return;
#define ATTNMUX_TRY(Element, head_dim, value_dim, feature_set) \
  if (params.query.width == head_dim && params.value.width == value_dim) return;
  ATTNMUX_FORWARD_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: this library was built with uneven_k disabled");
}

}  // namespace

void run_forward(const ForwardParams& params, const Launch& launch) {
  expect_even_dims(params);
  bind_context(launch);
#define ATTNMUX_TRY(Element, head_dim, value_dim, feature_set)                          \
  if (fits(params, ElementType::Element, head_dim, value_dim, FeatureSet::feature_set)) \
    return ATTNMUX_KERNELS::launch_forward<Element, head_dim, value_dim, FeatureSet::feature_set>(params, launch);
  ATTNMUX_FORWARD_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no forward kernel was built for this dtype, these head dims and features");
}

void run_backward(const BackwardParams& params, const Launch& launch) {
  expect_even_dims(params.forward);
  bind_context(launch);
#define ATTNMUX_TRY(Element, head_dim, value_dim, feature_set)                                  \
  if (fits(params.forward, ElementType::Element, head_dim, value_dim, FeatureSet::feature_set)) \
    return ATTNMUX_KERNELS::launch_backward<Element, head_dim, value_dim, FeatureSet::feature_set>(params, launch);
  ATTNMUX_BACKWARD_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no backward kernel was built for this dtype, these head dims and features");
}

}  // namespace attnmux
