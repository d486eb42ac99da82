// Finds the rows that a borrowed kernel got wrong, and copies ours over them (attnmux/backends/_torch/second_pass.py).
// A few lanes take a row. There is no shared memory and no barrier.
#include <cfloat>

#include "common/host.h"
#include "portable/serving/arrays.cuh"

namespace attnmux::portable {
namespace {

constexpr int kCheckThreads = 256, kCheckLanes = 8;

struct CheckedRow {
  unsigned batch, head, position;

  static __device__ __forceinline__ CheckedRow of_thread(const MarkedRows& rows) {
    const unsigned row = blockIdx.x * (kCheckThreads / kCheckLanes) + threadIdx.x / kCheckLanes,
                   line = row / rows.length;
    return {line / rows.heads, line % rows.heads, row % rows.length};
  }

  __device__ __forceinline__ int& mark(const MarkedRows& rows) const {
    return *reinterpret_cast<int*>(rows.marks.at(batch, head, position));
  }
  __device__ __forceinline__ Row row(const Array<4>& array, int width) const {
    return Row::of(array, width, batch, head, position);
  }
};

__global__ void __launch_bounds__(kCheckThreads) mark_unsound_kernel(const MarkParams params) {
  const MarkedRows& rows = params.rows;
  const CheckedRow place = CheckedRow::of_thread(rows);
  const bool is_real = place.batch < unsigned(rows.batch);
  const int lane = threadIdx.x % kCheckLanes;
  float nan_unless_finite = 0.f;
#pragma unroll 2
  for (int column = lane * 8; is_real && column < rows.width; column += kCheckLanes * 8) {
    const Eight values = place.row(rows.values, rows.width).load(column);
#pragma unroll
    for (int i = 0; i < 8; ++i) nan_unless_finite = fmaf(values[i], 0.f, nan_unless_finite);
  }
  nan_unless_finite = over_lanes<kCheckLanes>(nan_unless_finite, [](float a, float b) { return a + b; });
  if (!is_real || lane > 0) return;
  const auto stat = [&](int field) { return float_at(params.stats, place.batch, place.head, place.position, field); };
  const bool is_unsound = !(fabsf(stat(0) + nan_unless_finite) < params.huge_offset) && stat(1) != FLT_MIN;
  place.mark(rows) = is_unsound;
  if (is_unsound) *params.any = 1;
}

__global__ void __launch_bounds__(kCheckThreads) copy_marked_kernel(const MarkedRows rows, const Array<4> source) {
  const CheckedRow place = CheckedRow::of_thread(rows);
  if (place.batch >= unsigned(rows.batch) || !place.mark(rows)) return;
  for (int column = threadIdx.x % kCheckLanes * 8; column < rows.width; column += kCheckLanes * 8)
    place.row(rows.values, rows.width).store(column, place.row(source, rows.width).load(column));
}

LaunchShape shape_for(const MarkedRows& rows) {
  return {ceil_div(rows.batch * rows.heads * rows.length, kCheckThreads / kCheckLanes), kCheckThreads};
}

}  // namespace

void run_mark_unsound(const MarkParams& params, const Launch& launch) {
  launch_kernel<mark_unsound_kernel>(shape_for(params.rows), launch, params);
}

void run_copy_marked(const MarkedRows& rows, const Array<4>& source, const Launch& launch) {
  launch_kernel<copy_marked_kernel>(shape_for(rows), launch, rows, source);
}

}  // namespace attnmux::portable
