// dQ's way out when no shared memory is left for it: it goes from registers to global memory, and the dQ writer only
// waits and signals.
#pragma once

#include "hopper/backward/grad_query.cuh"
#include "hopper/backward/key_sums.cuh"

namespace attnmux::hopper {

// In a pair it polls for a turn while the one before is still being sent. That only slows the wide loop.
template <typename Tiles>
__device__ __forceinline__ void direct_dq_writer(const BackwardArguments<Tiles>& args, BackwardRings<Tiles>& shared,
                                                 Pipe<2>& pipe) {
  typename BackwardRings<Tiles>::TurnQueue::At queue_at;
  PendingRelease pending;
  Cursor<2> at;
  for (DqTurn turn; (turn = shared.turns.take_as_thread(queue_at)).index >= 0;) {
    const Cursor<2> own = at;
    at.advance();  // to the slot of the turn before
    const auto release_last = [&] {
      pipe.wait_until_empty(at);
      pending.release(args.semaphores);
    };
    bool is_early = turn.awaited > 0;
    if (Tiles::kIsPaired && is_early)
      arch::spin_until([&] { return !(is_early = !has_turn(args.semaphores, turn)) | pipe.is_empty(at); });
    if (is_early) {
      release_last();
      await_turn(args.semaphores, turn);
    }
    pipe.full(own).arrive();
    release_last();
    pending.defer(turn);
  }
  pipe.wait_until_all_empty(at);
  pending.release(args.semaphores);
}

// Sends out a warp's 16 columns of dQ, from the block's `first_query` on. Its warpgroup's sums start `offset` floats
// into the block's.
template <typename Element, typename Tiles, int kValues>
__device__ __forceinline__ void send_grad_query(const BackwardArguments<Tiles>& args, const DqTurn& turn, int offset,
                                                int first_query, int column, float (&share)[kValues]) {
  float4* sums = reinterpret_cast<float4*>(sums_of(args, turn, 0) + offset) +
                 arch::not_hoisted(threadIdx.x) % arch::kWarpgroupSize;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      visit(sums + i / 4 * arch::kWarpgroupSize, share[i], share[i + 1], share[i + 2], share[i + 3]);
    }
  };
  const auto kind = TurnKind(arch::uniform(int(turn.kind)));
  if (completes(kind)) {
    if (kind == TurnKind::Last) {
      for_each_vector([](float4* vector, float& x, float& y, float& z, float& w) {
        const float4 sum = __ldcg(vector);
        x += sum.x, y += sum.y, z += sum.z, w += sum.w;
      });
    }
    uint32_t pairs[kValues / 2];
    round_scaled<Element>(share, args.scale, pairs);
    arch::store_rows_transposed(
        pairs, arch::Corner::of(args.grad_query, turn.batch, turn.head, turn.row + first_query, column));
  } else if (kind == TurnKind::First) {
    for_each_vector([](float4* vector, float x, float y, float z, float w) { __stcg(vector, float4{x, y, z, w}); });
  } else {
    for_each_vector([](float4* vector, float x, float y, float z, float w) {
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(vector), "f"(x), "f"(y), "f"(z),
                   "f"(w)
                   : "memory");
    });
  }
}

}  // namespace attnmux::hopper
