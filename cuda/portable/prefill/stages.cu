// The kernels before and after the portable forward loop's.
#include "portable/prefill/finish.cuh"
#include "portable/prefill/planner.cuh"

namespace attnmux::portable {
namespace {

constexpr int kPlanThreads = 512, kFinishThreads = 256, kFinishBlocks = 2;  // the last on a multiprocessor

__global__ void __launch_bounds__(kPlanThreads) prefill_plan_kernel(const PrefillArguments args) {
  __shared__ Planner<kPlanThreads>::Storage shared;
  arch::let_next_kernel_start();
  if (blockIdx.x > 0) return fetch_early(args, blockIdx.x - 1, kPlanThreads);
  prefetch_lengths(args);
  Planner<kPlanThreads>(args, shared).run();
}

__global__ void __launch_bounds__(kFinishThreads, kFinishBlocks) prefill_finish_kernel(const PrefillArguments args) {
  // The plan was complete before this started. Only the forward kernel's results, and its bad pages, need a wait.
  const PrefillQueues queues = *args.queues;
  fill_unowned_tokens(args, queues.offsets, kFinishThreads);
  arch::wait_for_previous_kernel();
  const bool has_spoilt = *static_cast<volatile int*>(&args.queues->has_spoilt);
  const TileStore tiles = has_spoilt ? args.tiles : args.unfinished;
#pragma unroll 1
  for (int index = blockIdx.x; index < (has_spoilt ? queues.ends[kKeyless] : queues.unfinished); index += gridDim.x) {
    const PrefillTile tile = tiles.load(index);
    const bool is_spoilt = has_spoilt && args.is_spoilt[tile.sequence];
    if (tile.pieces != 1 || is_spoilt) finish_share(args, tile, is_spoilt, threadIdx.x, kFinishThreads);
  }
}

}  // namespace

void launch_plan(const PrefillArguments& args, const Launch& launch) {
  launch_kernel<prefill_plan_kernel>({1 + ceil_div(early_rows(args), kPlanThreads), kPlanThreads}, launch, args);
}

void launch_finish(const PrefillArguments& args, const Launch& launch) {
  const DeviceFacts& device = device_facts(launch.device);
  const int blocks = smaller(args.blocks, device.multiprocessors) * kFinishBlocks;
  launch_kernel<prefill_finish_kernel>({blocks, kFinishThreads, 0, arch::chains_kernels(device.family)}, launch, args);
}

}  // namespace attnmux::portable
