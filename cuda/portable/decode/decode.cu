// Picks the decode kernel's instance, and holds the kernel that merges the pieces of its cut tasks.
//
// Where launches chain, the merge kernel sets itself up while the decode kernel runs.
#include "portable/decode/kernel.cuh"

#include <stdexcept>

#include "instances.h"

namespace attnmux::portable {

#define ATTNMUX_DECLARE(Stored, head_dim) \
  extern template void launch_decode<Stored, head_dim>(const PagedParams&, const Launch&);
ATTNMUX_DECODE_INSTANCES(ATTNMUX_DECLARE)
#undef ATTNMUX_DECLARE

namespace {

template <bool kIsPlain>
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocks) decode_finish_kernel(const DecodeArguments given) {
  const DecodeArguments args = given.knowing<kIsPlain, !kIsPlain>();
  const int block = int(blockIdx.x) % args.merge_blocks, line = int(blockIdx.x) / args.merge_blocks;
  const int kv_head = line % args.kv_heads, number = line / args.kv_heads;
  CutTask task = args.regular_task(number);
  if (!args.is_regular) {
    arch::wait_for_previous_kernel();
    task = args.cut_tasks[number * larger(args.splits, 1)];
    if (task.pieces < 2) return;
  }
  merge_task<kMergeThreads, 2>(args, task, kv_head, block, [] {
    arch::wait_for_previous_kernel();
    return true;
  });
}

template <typename Stored>
bool holds(Scalar type) {
  if (std::is_same_v<Stored, Float8>) return is_fp8(type);
  return type == (std::is_same_v<Stored, BFloat16> ? Scalar::BFloat16 : Scalar::Float16);
}

}  // namespace

void merge_cut_tasks(const DecodeArguments& args, const Launch& launch) {
  const bool is_chained = arch::chains_kernels(device_facts(launch.device).family);
  const LaunchShape shape{merge_lines(args) * args.merge_blocks, kMergeThreads, 0, is_chained};
  if (args.is_plain && args.params.batch.offsets.data == nullptr)
    return launch_kernel<decode_finish_kernel<true>>(shape, launch, args);
  launch_kernel<decode_finish_kernel<false>>(shape, launch, args);
}

void run_decode(const PagedParams& params, const Launch& launch) {
  const Cache& cache = params.cache;
#define ATTNMUX_TRY(Stored, head_dim)                                                                  \
  if (holds<Stored>(cache.key.entries.type) && larger(cache.key.width, cache.value.width) <= head_dim) \
    return launch_decode<Stored, head_dim>(params, launch);
  ATTNMUX_DECODE_INSTANCES(ATTNMUX_TRY)
#undef ATTNMUX_TRY
  throw std::invalid_argument("attnmux: no decode kernel was built for this dtype and these head dims");
}

}  // namespace attnmux::portable
