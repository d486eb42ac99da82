#include "binding/features.h"

#include <climits>

namespace attnmux::binding {
namespace {

// The stride with which `tensor` is broadcast to `size` along an axis.
int64_t broadcast_stride(const char* name, const Tensor& tensor, int axis, int64_t size) {
  STD_TORCH_CHECK(tensor.size(axis) == 1 || tensor.size(axis) == size, "attnmux: ", name, " does not broadcast");
  return tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
}

template <typename Value>
const Value* read_vector(const char* name, const Tensor& tensor, int64_t size, ScalarType dtype, int device) {
  expect(name, tensor, {size}, dtype, device);
  STD_TORCH_CHECK(tensor.is_contiguous(), "attnmux: ", name, " must be contiguous");
  return static_cast<const Value*>(tensor.data_ptr());
}

Packing read_packing(const Dimensions& dims, const Window& window, const FeatureArguments& arguments) {
  const Tensor &queries = *arguments.query_offsets, &keys = *arguments.key_offsets;
  const int64_t count = queries.numel();
  STD_TORCH_CHECK(dims.batch == 1 && count > 0, "attnmux: packed sequences need a batch of one, and offsets");
  const int64_t most_tiles = ceil_div<int64_t>(std::max(dims.queries, dims.keys), 16) + count + 4;
  STD_TORCH_CHECK(dims.heads * most_tiles < 2 * kSizeLimit, "attnmux: too many heads or sequences for one call");
  const bool is_int64 = queries.scalar_type() == ScalarType::Long;
  const ScalarType dtype = is_int64 ? ScalarType::Long : ScalarType::Int;
  return {read_vector<void>("cu_seqlens_q", queries, count, dtype, dims.device),
          read_vector<void>("cu_seqlens_k", keys, count, dtype, dims.device),
          is_int64,
          int(count - 1),
          arguments.skips_outside,
          window,
          read_mailbox(*arguments.mailbox)};
}

bool is_tile_mask(const Tensor& mask) { return mask.scalar_type() == ScalarType::Int; }

MaskView read_tile_mask(const Dimensions& dims, const Tensor& mask, bool has_bits) {
  const int64_t rows = has_bits ? ceil_div<int64_t>(dims.queries, TileBits::kSide) : dims.queries;
  const int64_t columns = has_bits ? ceil_div<int64_t>(dims.keys, TileBits::kSide) : 4;
  STD_TORCH_CHECK(mask.dim() == 4 && mask.is_contiguous(), "attnmux: tile_mask must be 4-D and contiguous");
  expect("tile_mask", mask, {mask.size(0), mask.size(1), rows, columns}, ScalarType::Int, dims.device);
  return {mask.data_ptr(),
          has_bits ? MaskType::Tiles : MaskType::Intervals,
          broadcast_stride("tile_mask", mask, 0, dims.batch),
          broadcast_stride("tile_mask", mask, 1, dims.heads),
          int(columns),
          1};
}

TileBits read_tile_bits(const Dimensions& dims, const Tensor& bits) {
  STD_TORCH_CHECK(bits.dim() == 3 && bits.is_contiguous() && 0 < bits.size(0) && bits.size(0) <= INT_MAX,
                  "attnmux: tile_bits must be 3-D, contiguous and not empty");
  expect("tile_bits", bits, {bits.size(0), TileBits::kSide / 32, TileBits::kSide}, ScalarType::Int, dims.device);
  return {static_cast<const uint32_t*>(bits.data_ptr()), int(bits.size(0))};
}

DistanceBias read_distances(const Dimensions& dims, const Tensor& bias) {
  const int64_t before = DistanceBias::kMargin + dims.queries - 1, entries = before + dims.keys + DistanceBias::kMargin;
  STD_TORCH_CHECK(bias.dim() == 3 && bias.is_contiguous() && bias.size(1) * entries <= INT_MAX,
                  "attnmux: distances must be 3-D and contiguous, with under 2^31 entries for the heads of a sequence");
  expect("distances", bias, {bias.size(0), bias.size(1), entries}, ScalarType::Float, dims.device);
  return {{static_cast<const float*>(bias.data_ptr()) + before, int(broadcast_stride("distances", bias, 0, dims.batch)),
           int(broadcast_stride("distances", bias, 1, dims.heads))}};
}

void expect_features_built(const FeatureArguments& arguments) {
  const bool is_bool_mask =
      arguments.mask && (arguments.mask->scalar_type() == ScalarType::Bool || is_tile_mask(*arguments.mask));
  expect_built(built::kMask, is_bool_mask, "mask");
  expect_built(built::kBias, (arguments.mask && !is_bool_mask) || arguments.distances, "bias");
  expect_built(built::kAlibi, arguments.slopes.has_value(), "alibi");
  expect_built(built::kSinks, arguments.sinks.has_value(), "sinks");
  expect_built(built::kVarlen, arguments.query_offsets.has_value(), "varlen");
  expect_built(built::kDropout, arguments.dropout_p > 0, "dropout");
  expect_built(built::kSoftcap, arguments.softcap != 0, "softcap");
}

}  // namespace

HeadValues read_head_values(const char* name, const Dimensions& dims, const Tensor& values, int64_t batch,
                            int64_t heads) {
  STD_TORCH_CHECK(values.dim() == 2 && values.is_contiguous(), "attnmux: ", name, " must be 2-D and contiguous");
  expect(name, values, {values.size(0), values.size(1)}, ScalarType::Float, dims.device);
  return {static_cast<const float*>(values.data_ptr()), int(broadcast_stride(name, values, 0, batch)),
          int(broadcast_stride(name, values, 1, heads))};
}

MaskView read_mask(const Dimensions& dims, const Tensor& mask) {
  const ScalarType dtype = mask.scalar_type();
  STD_TORCH_CHECK(mask.dim() == 4 && mask.is_cuda() && mask.get_device_index() == dims.device &&
                      (dtype == ScalarType::Bool || dtype == ScalarType::Float || dtype == dims.dtype),
                  "attnmux: the rank, dtype or device of attn_mask does not fit the other tensors");
  const auto stride = [&](int axis, int64_t size) { return broadcast_stride("attn_mask", mask, axis, size); };
  const int64_t query_stride = stride(2, dims.queries), key_stride = stride(3, dims.keys);
  STD_TORCH_CHECK(query_stride <= INT_MAX && key_stride <= 1, "attnmux: the rows of attn_mask must be contiguous");
  const MaskType type = dtype == ScalarType::Bool    ? MaskType::Bool
                        : dtype == ScalarType::Float ? MaskType::Float32
                                                     : MaskType::Element;
  return {mask.data_ptr(), type, stride(0, dims.batch), stride(1, dims.heads), int(query_stride), int(key_stride)};
}

Features read_features(const Dimensions& dims, const Window& window, const FeatureArguments& arguments) {
  expect_features_built(arguments);
  Features features{};
  int64_t batch = dims.batch;
  if (arguments.query_offsets) {
    STD_TORCH_CHECK(arguments.key_offsets && arguments.mailbox && !arguments.mask && !arguments.distances,
                    "attnmux: packed sequences need two offsets, a mailbox and no mask");
    features.packing = read_packing(dims, window, arguments);
    batch = features.packing.sequences;
  }
  if (const OptionalTensor& mask = arguments.mask) {
    const bool has_bits = arguments.tile_bits.has_value();
    features.mask = is_tile_mask(*mask) ? read_tile_mask(dims, *mask, has_bits) : read_mask(dims, *mask);
  }
  if (arguments.tile_bits) features.tile_bits = read_tile_bits(dims, *arguments.tile_bits);
  if (arguments.distances) {
    STD_TORCH_CHECK(!features.mask.is_float(), "attnmux: distances take the place of a float mask");
    features.distances = read_distances(dims, *arguments.distances);
  }
  features.finds_max_logit = arguments.finds_max_logit;
  if (arguments.slopes) features.slopes = read_head_values("alibi_slopes", dims, *arguments.slopes, batch, dims.heads);
  if (arguments.sinks) {
    features.sinks = read_vector<float>("sinks", *arguments.sinks, dims.heads, ScalarType::Float, dims.device);
  }
  features.softcap = arguments.softcap;
  if (const double p = arguments.dropout_p; arguments.rng_state && p > 0) {
    const uint32_t threshold = p * 65536 + 0.5;
    features.dropout = {read_vector<int64_t>("rng_state", *arguments.rng_state, 2, ScalarType::Long, dims.device),
                        threshold, threshold < 65536 ? float(1 / (1 - p)) : 0.f};
  }
  return features;
}

}  // namespace attnmux::binding
