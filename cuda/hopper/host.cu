#include "hopper/host.h"

#include <cudaTypedefs.h>

#include <stdexcept>
#include <string>

namespace attnmux::hopper {
namespace {

// Found through the runtime, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_map_encoder() {
  void* encoder = nullptr;
  cudaDriverEntryPointQueryResult result;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000, cudaEnableDefault, &result),
        "finding the tensor-map encoder");
  if (result != cudaDriverEntryPointSuccess) throw std::runtime_error("attnmux: this driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

}  // namespace

// A packed view starts before its memory does. But TMA touches a map's first address whenever it fills a box with
// zeros, and faults if nothing is there. So the map starts at the memory, and steps back to the view's origin along a
// fifth axis, whose offset wraps round 2^64.
arch::TensorMap tensor_map(const TensorView& tensor, int box_rows, bool is_packed, int box_heads) {
  constexpr int kTurns = 1 << 30;          // beyond any length
  constexpr cuuint64_t kLap = 1ull << 34;  // bytes; kTurns of them are 2^64
  static const auto encode = find_map_encoder();
  const auto bytes = [](int64_t elements) { return cuuint64_t(elements) * sizeof(uint16_t); };
  arch::TensorMap map{{}, is_packed ? kTurns - tensor.length : 0, is_packed ? kTurns : 0};
  uint16_t* first = tensor.row(is_packed ? tensor.length : 0, 0, 0);
  const cuuint64_t sizes[] = {cuuint64_t(tensor.width), cuuint64_t(tensor.length), cuuint64_t(tensor.heads),
                              cuuint64_t(map.first_batch + tensor.batch), cuuint64_t(map.turns + 1)};
  const cuuint64_t strides[] = {bytes(tensor.row_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride),
                                kLap - bytes(tensor.batch_stride) % kLap};
  const cuuint32_t box[] = {64, cuuint32_t(box_rows), cuuint32_t(box_heads), 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const CUresult status = encode(&map.encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, first, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("attnmux: the driver refused a tensor map, with error " + std::to_string(status));
  }
  return map;
}

}  // namespace attnmux::hopper
