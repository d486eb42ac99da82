// Launches the 8-bit forward: the passes of operands.cuh, and the kernel chained to them.
#include "hopper/eight_bit/consumer.cuh"
#include "hopper/forward/kernel.cuh"

namespace attnmux::hopper {
namespace {

template <typename Tiles>
__global__ void __launch_bounds__(kForwardThreads<Tiles>, 1)
    eight_bit_kernel(const __grid_constant__ EightBitArguments args) {
  using Loader = TmaLoader<void, Tiles>;
  auto& shared = shared_storage<ForwardStorage<Tiles>>();
  if constexpr (Tiles::kIsInt8) shared.integer_bias.init();
  Loader::set_up(args, shared);
  if (const int warp = arch::warp_index(); warp < arch::kWarpgroupWarps) {
    if (!Loader::template has_first_tile<true>(args, shared)) return;
    arch::shrink_registers<Tiles::kLoaderRegisters>();
    Loader::run(args, shared, warp);
  } else if (Loader::template has_first_tile<false>(args, shared)) {
    arch::grow_registers<Tiles::kConsumerRegisters>();
    EightBitConsumer<Tiles>(args, shared, warp - arch::kWarpgroupWarps).run();
  }
}

template <typename Tiles>
void launch_tiled(const EightBitParams& params, const Launch& launch) {
  EightBitArguments args{};
  args.bytes = make_byte_operands(params, Tiles::kChannels, launch);
  ForwardParams forward = params.forward;
  forward.query = args.bytes.query, forward.key = args.bytes.key;
  const LaunchShape shape = plan_forward<Tiles>(args, by_sequence(forward), launch);
  args.value_map = tensor_map(args.bytes.value, Tiles::kChannels, false);
  args.changes.softcap = Softcap::of(forward.features.softcap, 1.f);
  args.changes.table.unlisted = Cover::Whole;
  args.writes_fp16 = forward.element == ElementType::Float16;
  launch_kernel<eight_bit_kernel<Tiles>>(shape, launch, args);
}

template <int kDim>
void launch_either(const EightBitParams& params, const Launch& launch) {
  (params.is_fp8 ? launch_tiled<EightBitTiles<kDim, false>> : launch_tiled<EightBitTiles<kDim, true>>)(params, launch);
}

}  // namespace

void run_eight_bit(const EightBitParams& params, const Launch& launch) {
  const int dim = larger(params.forward.query.width, params.forward.value.width) << params.is_fp8;
  if (dim > 256) throw std::invalid_argument("attnmux: the 8-bit kernels take head dims up to 256");
  bind_context(launch);
  if (dim <= 64 && params.is_fp8) return launch_tiled<EightBitTiles<64, false>>(params, launch);
  (dim <= 128 ? launch_either<128> : launch_either<256>)(params, launch);
}

}  // namespace attnmux::hopper
