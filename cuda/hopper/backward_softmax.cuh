// One step's way from S and dP to P and dS, for all of backward's maths loops.
#pragma once

#include "arch/fragment_map.cuh"
#include "hopper/backward_rings.cuh"

namespace attnmux::hopper {

// dS from dP, and from what `StepSoftmax::to_weights_and_factors` left.
template <Flavour kFlavour>
__device__ __forceinline__ float score_gradient(float grad_weight, float factor, float keep_scale, float delta) {
  if constexpr (kFlavour != Flavour::Full) return factor * (grad_weight - delta);
  return fabsf(factor) * fmaf(signbit(factor) ? 0.f : grad_weight, keep_scale, -delta);
}

// For a warpgroup's kKeys keys, from a multiple of that. Made once the step's Q has landed.
template <typename Element, typename Tiles, typename Map, int kKeys = 64>
class StepSoftmax {
 public:
  __device__ __forceinline__ StepSoftmax(const BackwardArguments<Tiles>& args, const BackwardRings<Tiles>& shared,
                                         int stage, int sequence, int first_key)
      : args_(args),
        shared_(shared),
        stage_(stage),
        sequence_(sequence),
        header_(shared.block[stage].header),
        position_{header_.first_query, Tiles::kQueries, first_key, kKeys} {
    if constexpr (Tiles::kIsVaried) note_ = shared.note[stage];
  }

  __device__ __forceinline__ LaneValues<Map> exponent_bias() const { return {shared_.block[stage_].exponent_bias, 0}; }
  __device__ __forceinline__ LaneValues<Map> delta() const { return {shared_.block[stage_].delta, 0}; }

  // For the flavours before Full, where the weights need only S.
  __device__ __forceinline__ void ready_scores(float (&scores)[Map::kValues]) {
    if constexpr (Tiles::kIsVaried) {
      scale_if_early(scores, args_.scale);
      finish_scores(scores);
    } else {
      prepare_recomputed_scores<Map, Tiles::kQueries>(scores, header_, args_.workspace.offsets, args_.scale,
                                                      args_.tiles.band, position_);
    }
  }

  __device__ __forceinline__ void weigh(float (&scores)[Map::kValues], const LaneValues<Map>& bias) const {
    recompute_weights<Map>(scores, bias, args_.scale);
  }

  // The whole of it for the Full flavour. Call it while both products run.
  __device__ __forceinline__ void run_full(float (&scores)[Map::kValues], float (&gradient)[Map::kValues],
                                           uint32_t (&weight_pairs)[Map::kValues / 2],
                                           uint32_t (&gradient_pairs)[Map::kValues / 2]) {
    const KeptScores<Map, kKeys> kept = draw_kept();
    arch::finish_products<0>(scores, gradient);
    const bool has_cap = args_.changes.softcap.is_on();
    if (has_cap) {
      centre_gradient<Map>(gradient, kept, args_.dropout.keep_scale, delta());
      args_.changes.softcap.apply(scores);
      apply_cap_slope(gradient, scores, args_.changes);
    } else {
      scale_if_early(scores, args_.scale);
    }
    finish_scores(scores);
    // Each branch goes all the way, so that only the rounded values have to meet in the same registers.
    const auto finish = [&](auto make_gradient) {
      arch::pin(scores);
      weigh(scores, exponent_bias());
      make_gradient();
      arch::to_operand<Element>(scores, weight_pairs);
      arch::to_operand<Element>(gradient, gradient_pairs);
      arch::pin(weight_pairs);
      arch::pin(gradient_pairs);
    };
    if (has_cap) {
      finish([&] { weigh_gradient(gradient, scores, kept); });
    } else {
      finish([&] { to_dropped_gradient<Map>(gradient, scores, kept, args_.dropout.keep_scale, delta()); });
    }
  }

  // The half that needs only S, for any flavour. Call it while that product runs. The scores become what multiplies the
  // centred dP, and in the Full flavour their signs say which are dropped.
  __device__ __forceinline__ void to_weights_and_factors(float (&scores)[Map::kValues],
                                                         uint32_t (&weight_pairs)[Map::kValues / 2]) {
    if constexpr (Tiles::kFlavour != Flavour::Full) {
      const LaneValues<Map> bias = exponent_bias();
      arch::finish_products<0>(scores);
      ready_scores(scores);
      weigh(scores, bias);
      arch::to_operand<Element>(scores, weight_pairs);
    } else {
      const KeptScores<Map, kKeys> kept = draw_kept();
      arch::finish_products<0>(scores);
      float slopes[Map::kValues];
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) slopes[i] = 1.f;
      scale_and_cap<Flavour::Full>(scores, args_.scale, args_.changes);
      apply_cap_slope(slopes, scores, args_.changes);
      finish_scores(scores);
      weigh(scores, exponent_bias());
#pragma unroll
      for (int first = 0; first < Map::kValues; first += 2) {
        const auto dropped = [&](int i) { return kept.keeps(i) ? scores[i] : 0.f; };
        weight_pairs[first / 2] = arch::pack<Element>(dropped(first), dropped(first + 1));
#pragma unroll
        for (int i = first; i < first + 2; ++i)
          scores[i] = copysignf(scores[i] * slopes[i], kept.keeps(i) ? 1.f : -1.f);
      }
    }
  }

  __device__ __forceinline__ void add_bias_gradient(const uint32_t (&grad_scores)[Map::kValues / 2]) const {
    if constexpr (kSharesBias<Tiles>) {
      if (args_.bias.gradient != nullptr) Bias::add_gradient(args_.bias, note_.index(), grad_scores);
    }
  }

 private:
  using Bias = BiasFragment<Element, BackwardBiasLayout<Tiles>>;

  __device__ __forceinline__ const Sequence& sequence() const { return shared_.sequences.get(sequence_, args_.tiles); }
  __device__ __forceinline__ int head() const { return shared_.visit[stage_].head; }

  __device__ __forceinline__ KeptScores<Map, kKeys> draw_kept() const {
    KeptScores<Map, kKeys> kept;
    if (built::kDropout && args_.dropout.state != nullptr)
      kept.draw(args_.dropout, sequence().index, head(), position_);
    return kept;
  }

  __device__ __forceinline__ void finish_scores(float (&scores)[Map::kValues]) {
    note_.make_uniform();
    if constexpr (kSharesBias<Tiles>) {
      if (note_.adds_shared_bias()) {
        Bias bias;
        bias.load(args_.bias, note_.index());
        bias.add_to(scores);
      }
    }
    if (note_.needs_bias_or_mask()) {
      const ScoreBlock position{arch::uniform(position_.first_query), Tiles::kQueries, position_.first_key, kKeys};
      bias_and_mask<Element, Map, kKeys>(scores, args_.changes, scored_head(sequence(), head()), position,
                                         note_.cover());
    }
    if (arch::any_lane(header_.is_unfolded)) {
      subtract_offsets<Map, Tiles::kQueries>(scores, header_, args_.workspace.offsets, args_.scale,
                                             header_.first_query);
    }
  }

  const BackwardArguments<Tiles>& args_;
  const BackwardRings<Tiles>& shared_;
  const int stage_, sequence_;
  const QueryBlockHeader header_;
  const ScoreBlock position_;
  StepNote note_;
};

}  // namespace attnmux::hopper
