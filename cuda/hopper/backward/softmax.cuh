// One step's way from S and dP to P and dS, for all of backward's loops.
#pragma once

#include "arch/fragment_map.cuh"
#include "hopper/backward/rings.cuh"

namespace attnmux::hopper {

// dS from dP, and from what `StepSoftmax::to_weights_and_factors` left.
template <FeatureSet kFeatureSet>
__device__ __forceinline__ float score_gradient(float grad_weight, float factor, float keep_scale, float delta) {
  if constexpr (kFeatureSet != FeatureSet::Full) return factor * (grad_weight - delta);
  return fabsf(factor) * fmaf(signbit(factor) ? 0.f : grad_weight, keep_scale, -delta);
}

// `Step` says which scores these are, and has their queries' statistics: RingStep, FewKeysStep or StagedStep.
template <typename Element, typename Tiles, typename Map, typename Step>
class StepSoftmax {
  using Kept = KeptScores<Map, Step::kKeyAlignment>;

 public:
  explicit __device__ __forceinline__ StepSoftmax(const Step& step) : step_(step), args_(step.arguments()) {}

  __device__ __forceinline__ LaneValues<Map> exponent_bias() const { return step_.exponent_bias(); }
  __device__ __forceinline__ LaneValues<Map> delta() const { return step_.delta(); }

  // For the feature sets before Full, where the weights need only S.
  __device__ __forceinline__ void ready_scores(float (&scores)[Map::kValues]) {
    if constexpr (Tiles::kHasFeatures) {
      scale_if_early(scores, args_.scale);
      finish_scores(scores);
    } else {
      step_.prepare_plain_scores(scores);
    }
  }

  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const LaneValues<Map>& bias) const {
    step_.exponentiate(scores, bias, args_.scale);
  }

  // The whole of it, for a loop that has nothing to do between S and dP. Call it while both MMAs run.
  __device__ __forceinline__ void run(float (&scores)[Map::kValues], float (&gradient)[Map::kValues],
                                      uint32_t (&weight_pairs)[Map::kValues / 2],
                                      uint32_t (&gradient_pairs)[Map::kValues / 2]) {
    const Kept kept = draw_kept();
    arch::wait_for_mmas<0>(scores, gradient);
    constexpr bool kIsFull = Tiles::kFeatureSet == FeatureSet::Full;
    const bool has_cap = kIsFull && args_.changes.softcap.is_on();
    if (has_cap) {
      centre_gradient<Map>(gradient, kept, args_.dropout.keep_scale, delta());
      args_.changes.softcap.apply(scores);
      apply_cap_slope(gradient, scores, args_.changes);
    } else if constexpr (kIsFull) {
      scale_if_early(scores, args_.scale);
    }
    kIsFull ? finish_scores(scores) : ready_scores(scores);
    // Each branch goes all the way, so that only the rounded values have to meet in the same registers.
    const auto finish = [&](auto make_gradient) {
      arch::pin(scores);
      exponentiate(scores, exponent_bias());
      make_gradient();
      arch::to_operand<Element>(scores, weight_pairs);
      arch::to_operand<Element>(gradient, gradient_pairs);
      arch::pin(weight_pairs);
      arch::pin(gradient_pairs);
    };
    if constexpr (!kIsFull) {
      finish([&] { to_score_gradient<Map>(gradient, scores, delta()); });
    } else if (has_cap) {
      finish([&] { multiply_by_weights(gradient, scores, kept); });
    } else {
      finish([&] { to_dropped_gradient<Map>(gradient, scores, kept, args_.dropout.keep_scale, delta()); });
    }
  }

  // The half that needs only S, for any feature set. Call it while that MMA runs. The scores become what multiplies
  // the centred dP, and in the Full feature set their signs say which are dropped.
  __device__ __forceinline__ void to_weights_and_factors(float (&scores)[Map::kValues],
                                                         uint32_t (&weight_pairs)[Map::kValues / 2]) {
    if constexpr (Tiles::kFeatureSet != FeatureSet::Full) {
      const LaneValues<Map> bias = exponent_bias();
      arch::wait_for_mmas<0>(scores);
      ready_scores(scores);
      exponentiate(scores, bias);
      arch::to_operand<Element>(scores, weight_pairs);
    } else {
      const Kept kept = draw_kept();
      arch::wait_for_mmas<0>(scores);
      float slopes[Map::kValues];
#pragma unroll
      for (int i = 0; i < Map::kValues; ++i) slopes[i] = 1.f;
      scale_and_cap<FeatureSet::Full>(scores, args_.scale, args_.changes);
      apply_cap_slope(slopes, scores, args_.changes);
      finish_scores(scores);
      exponentiate(scores, exponent_bias());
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
    if constexpr (Step::kMayShareBias) {
      if (args_.bias.gradient != nullptr) Step::Bias::add_gradient(args_.bias, step_.metadata.index(), grad_scores);
    }
  }

 private:
  __device__ __forceinline__ Kept draw_kept() const {
    Kept kept;
    if (Tiles::kFeatureSet == FeatureSet::Full && built::kDropout && args_.dropout.state != nullptr &&
        step_.warp_has_keys())
      kept.draw(args_.dropout, step_.batch(), step_.head(), step_.position());
    return kept;
  }

  // Few registers are free for a float mask's loads, so they would wait for memory one batch after another.
  __device__ __forceinline__ void prefetch_mask(const ScoredHead& at, const ScoreBlock& block) const {
    const MaskView& mask = args_.changes.mask;
    if (!mask.is_float()) return;
    const int thread = arch::not_hoisted(threadIdx.x) % arch::kWarpgroupSize;
    const unsigned query = smaller(block.first_query + thread, at.band.queries - 1);  // which may be the next step's
    const int64_t row =
        at.batch * mask.batch_stride + at.head * mask.head_stride + uint64_t(query) * unsigned(mask.query_stride);
#pragma unroll
    for (int part = 0; part <= 2; ++part) {
      const int key = smaller(block.first_key + part * (block.keys - 1) / 2, at.band.keys - 1) * mask.key_stride;
      arch::prefetch_line(static_cast<const char*>(mask.data) +
                          ((row + key) << (mask.type == MaskType::Float32 ? 2 : 1)));
    }
  }

  __device__ __forceinline__ void finish_scores(float (&scores)[Map::kValues]) {
    StepMetadata& metadata = step_.metadata;
    metadata.make_uniform();
    if constexpr (Step::kMayShareBias) {
      if (metadata.adds_shared_bias()) step_.shared_bias().add_to(scores);
    }
    if (metadata.needs_bias_or_mask()) {
      ScoreBlock position = step_.position();
      position.first_query = arch::uniform(position.first_query);
      const ScoredHead at = step_.scored();
      if (built::kBias && metadata.cover() == Cover::Biased) prefetch_mask(at, position);
      bias_and_mask<Tiles::kFeatureSet, Element, Map, Step::kKeyAlignment>(scores, args_.changes, at, position,
                                                                           metadata.cover());
    }
    step_.centre_scores(scores);
  }

  Step step_;
  const typename Step::Arguments& args_;
};

// A step of the main kernel, for a warpgroup's kKeys keys from a multiple of that. Made once the step's Q has landed.
template <typename Element, typename Tiles, typename Map, int kKeys>
class RingStep {
 public:
  using Arguments = BackwardArguments<Tiles>;
  using Bias = BiasFragment<Element, BackwardBiasLayout<Tiles>>;
  static constexpr int kKeyAlignment = kKeys;
  static constexpr bool kMayShareBias = kSharesBias<Tiles>;

  __device__ __forceinline__ RingStep(const Arguments& args, const BackwardRings<Tiles>& shared, int stage,
                                      int sequence, int first_key)
      : args_(args),
        shared_(shared),
        stage_(stage),
        sequence_(sequence),
        first_key_(first_key),
        header_(shared.block[stage].header) {
    if constexpr (Tiles::kHasFeatures) metadata = shared.metadata[stage];
  }

  __device__ __forceinline__ const Arguments& arguments() const { return args_; }
  __device__ __forceinline__ int batch() const { return sequence().index; }
  __device__ __forceinline__ int head() const { return shared_.turn[stage_].head; }
  __device__ __forceinline__ ScoredHead scored() const { return scored_head(sequence(), head()); }
  __device__ __forceinline__ ScoreBlock position() const {
    return {header_.first_query, Tiles::kQueries, first_key_, kKeys};
  }
  __device__ __forceinline__ bool warp_has_keys() const {
    return arch::any_lane(first_key_ + Map::lane_key() < sequence().band.keys);
  }
  __device__ __forceinline__ LaneValues<Map> exponent_bias() const { return {shared_.block[stage_].exponent_bias, 0}; }
  __device__ __forceinline__ LaneValues<Map> delta() const { return {shared_.block[stage_].delta, 0}; }

  __device__ __forceinline__ Bias shared_bias() const {
    Bias bias;
    bias.load(args_.bias, metadata.index());
    return bias;
  }

  __device__ __forceinline__ void prepare_plain_scores(float (&scores)[Map::kValues]) const {
    prepare_recomputed_scores<Map, Tiles::kQueries>(scores, header_, args_.workspace.offsets, args_.scale,
                                                    args_.tiles.band, position());
  }

  __device__ __forceinline__ void centre_scores(float (&scores)[Map::kValues]) const {
    if (!arch::any_lane(header_.is_unfolded)) return;
    subtract_offsets<Map, Tiles::kQueries>(scores, header_, args_.workspace.offsets, args_.scale, header_.first_query);
  }

  __device__ __forceinline__ void exponentiate(float (&scores)[Map::kValues], const LaneValues<Map>& bias,
                                               const ScoreScale& scale) const {
    recompute_weights<Map>(scores, bias, scale);
  }

  StepMetadata metadata;

 private:
  __device__ __forceinline__ decltype(auto) sequence() const { return shared_.sequences.get(sequence_, args_.tiles); }

  const Arguments& args_;
  const BackwardRings<Tiles>& shared_;
  const int stage_, sequence_, first_key_;
  const QueryBlockHeader header_;
};

template <typename Element, typename Tiles, typename Map, int kKeys = 64>
using RingSoftmax = StepSoftmax<Element, Tiles, Map, RingStep<Element, Tiles, Map, kKeys>>;

}  // namespace attnmux::hopper
