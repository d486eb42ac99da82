"""Runs any model of transformers under "eager" and "attnmux", on each kind of input that "eager" takes."""

import inspect
import itertools
import re

import any_model
import torch
import transformers

import attnmux

LENGTHS = (3, 1, 8)  # of the packed documents
LENGTH = sum(LENGTHS)
OFFSETS = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
CU_SEQ_LENS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "max_length_q": 8, "max_length_k": 8}
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
IDS = torch.randint(4, 30, (2, LENGTH), generator=torch.Generator().manual_seed(1))
# Errors that name a cause and a way out. The last is transformers' own, for linear attention with no kernel.
REFUSAL = "attn_implementation='attnmux'|cu_seq_lens_k must|can't keep packed sequences apart without"
LEFT_PADDING = (torch.arange(LENGTH) >= torch.tensor([[0], [4]])).long()


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def _names(model):
    return list(inspect.signature(model.forward).parameters)


def _first(config, *names, default=None):
    return next((getattr(config, name) for name in names if getattr(config, name, None)), default)


def _other_inputs(model, names):
    """Guesses at the images, sound or series that a model takes."""
    config = _first(model.config, "vision_config", "encoder_config", "audio_config", default=model.config)
    size, patch = (_first(config, name, default=usual) for name, usual in (("image_size", 64), ("patch_size", 16)))
    size = tuple(size)[-2:] if isinstance(size, (list, tuple)) else (size, size)
    channels = _first(config, "num_channels", "in_channels", default=3)
    if "grid_thw" in names and isinstance(patch, int):
        width = channels * _first(config, "temporal_patch_size", default=1) * patch**2
        for shape in ((32, width), (32, channels, patch, patch)):
            yield {names[0]: _random(*shape), "grid_thw": torch.tensor([[1, 4, 4], [1, 4, 4]])}
    for name in {"pixel_values", "pixel_values_videos"}.intersection(names):
        for each in ((64, 64), size):
            if isinstance(channels, int) and isinstance(each[0], int) and each[0] <= 640:
                yield {name: _random(2, channels, *each)}
                yield {name: _random(2, _first(config, "num_frames", default=2), channels, *each)}
    if "input_features" in names and "attention_mask" in names:
        for bins in {_first(config, "num_mel_bins", "input_dim", "input_feat_size", default=80), 128}:
            yield {"input_features": _random(2, 64, bins), "attention_mask": torch.ones(2, 64, dtype=torch.bool)}
    bins = _first(
        config, "num_mel_bins", "input_dim", "feature_size", "input_feat_per_channel", "feature_projection_input_dim"
    )
    if "input_features" in names:
        yield {"input_features": _random(2, 64, bins or 80)}
        yield {"input_features": _random(2, bins or 80, 2 * _first(config, "max_source_positions", default=32))}
    if "input_values" in names:
        yield {"input_values": _random(2, 4000)}
        yield {"input_values": _random(2, 1, 4000)}
        yield {"input_values": _random(2, _first(config, "max_length", default=64), bins or 80)}
    if "past_values" in names:
        yield {"past_values": _random(2, _first(config, "context_length", default=32), 1)}
        yield {"past_values": _random(2, _first(config, "context_length", default=32))}
    if names[:1] in (["inputs_embeds"], ["hidden_states"], ["query_embeds"]):
        yield {names[0]: _random(2, LENGTH, _first(config, "hidden_size", default=64))}


def _tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):  # only "eager" has attention weights
        output = [part for name, part in output.items() if not name.endswith("attentions")]
    return [each for part in output for each in _tensors(part)] if isinstance(output, (list, tuple)) else []


def _run(function, model):
    torch.manual_seed(3)  # some models draw numbers even in evaluation
    with torch.no_grad():
        return _tensors(function(model))


def _try(function, model):
    """None if the model does not take this input."""
    try:
        result = _run(function, model)
    except Exception:
        return None
    return result if result and not any(each.isnan().any() for each in result) else None


def _error(ours, expected):
    """The largest difference, as a share of each tensor's largest value."""
    if expected is None or [each.shape for each in ours] != [each.shape for each in expected]:
        return torch.inf
    worst = 0.0
    for mine, theirs in zip(ours, expected, strict=True):
        if theirs.numel():
            size = theirs.where(theirs.abs() < 1e30, 0).abs().max().clamp_min(1e-6)
            error = (mine - theirs).abs().where(mine != theirs, 0).nan_to_num(torch.inf)
            worst = max(worst, (error.max() / size).item())
    return worst


TOLERANCE = 2e-4


class Comparison:
    """`compared` has the kinds of input that ran, and `wrong` a line for each that gave another result."""

    def __init__(self):
        self.compared, self.wrong, self.refusals, self.calls = set(), [], set(), 0

    def _ours(self, function, model):
        with attnmux.record() as calls:
            try:
                result = _run(function, model)
            except (NotImplementedError, ValueError) as error:
                if not re.search(REFUSAL, str(error)):
                    raise
                self.refusals.add(str(error))
                result = None
        self.calls += calls.total()
        return result, calls.total()

    def _judge(self, kind, model, ours, *allowed):
        if ours is None:
            return
        self.compared.add(kind)
        error = min(_error(ours, each) for each in allowed)
        if not error <= TOLERANCE:
            self.wrong.append(f"{type(model).__name__}, {kind}: off by {error:.2g}")

    def same(self, kind, eager, ours, function, reference=None):
        expected = _try(reference or function, eager)
        if expected is not None:
            self._judge(kind, ours, self._ours(function, ours)[0], expected)
        return expected is not None

    def part(self, eager, ours):
        """Whether any input was found for this model."""
        names = _names(eager)
        others = list(_other_inputs(eager, names))
        if "decoder_input_ids" in names:
            others = [{"input_ids": IDS, "attention_mask": LEFT_PADDING.flip(1)}] * ("input_ids" in names) + others
            if any(self._tokens(eager, ours, names, "decoder_", each) for each in others):
                return True
        elif "input_ids" in names and any(self._tokens(eager, ours, names, "", each) for each in [{}, *others]):
            return True
        for inputs in others:
            if self.same("no tokens", eager, ours, lambda model, inputs=inputs: model(**inputs)):
                if "input_ids" not in names:  # a tower, which the text's offsets reach too
                    self.same("the text's offsets", eager, ours, lambda model, x=inputs: model(**x, **CU_SEQ_LENS))
                return True
        return False

    def _tokens(self, eager, ours, names, prefix, others):
        def call(model, ids, mask=None, **options):
            inputs = {name: each[: len(ids)] for name, each in others.items()} | {prefix + "input_ids": ids}
            return model(**inputs, **({} if mask is None else {prefix + "attention_mask": mask}), **options)

        ones = torch.ones_like(IDS)
        plain = (lambda model: call(model, IDS), lambda model: call(model, IDS, ones))
        # Given no mask, the Moshi of transformers 5.17 makes none, and under "eager" alone it sees the future.
        reference = plain[1] if eager.config.model_type == "moshi" else None
        if not any(self.same("plain", eager, ours, each, reference) for each in plain):
            return False
        self.same("left-padded", eager, ours, lambda model: call(model, IDS, LEFT_PADDING))
        cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in names), None)

        def in_steps(model, cache, mask):
            outputs = []
            for begin, end in ((0, 8), (8, 9), (9, LENGTH)):
                past = {} if cache is None else {cache_name: cache}
                padding = None if mask is None else mask[:, :end]
                outputs.append(call(model, IDS[:, begin:end], padding, use_cache=True, **past))
                cache = outputs[-1][cache_name]
            return [output[0] for output in outputs]

        def static(model):
            return transformers.StaticCache(model.config, max_cache_len=16)

        for mask in (None, LEFT_PADDING) * (cache_name is not None):
            self.same("cached", eager, ours, lambda model, mask=mask: in_steps(model, None, mask))
            self.same("static cache", eager, ours, lambda model, mask=mask: in_steps(model, static(model), mask))
        self._packed(eager, ours, call, prefix + "position_ids" if prefix + "position_ids" in names else None, others)
        return True

    def _packed(self, eager, ours, call, positions_name, others):
        ids, document = IDS[:1], torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
        shared = {}
        if "input_ids" in others:  # the decoder is what is packed, and its keys from the encoder are as many
            encoded = _try(lambda model: model.get_encoder()(**{k: v[:1] for k, v in others.items()})[0], eager)
            if encoded is None:
                return
            shared = {"encoder_outputs": transformers.modeling_outputs.BaseModelOutput(encoded[0])}

        def hidden(model, ids, positions=None, mask=None, **options):
            if positions is not None and positions_name:
                options[positions_name] = positions
            output = call(model, ids, mask, **options, **shared)[0]
            assert output.shape[:2] == ids.shape
            return output

        def each_alone(model):
            parts = zip(ids.split(LENGTHS, 1), POSITIONS.split(LENGTHS, 1), strict=True)
            return torch.cat([hidden(model, *part) for part in parts], 1)

        alone = _try(each_alone, eager)
        if alone is None:
            return
        # What a mask can do. A recurrent layer or a convolution still carries one document into the next.
        same = document[:, None] == document
        masked = [
            _try(lambda model, keep=keep: hidden(model, ids, POSITIONS, torch.where(keep, 0, -1e30)[None, None]), eager)
            for keep in (same, same.tril())
        ]
        for kind, options in {"packed by position_ids": {}, "packed by cu_seq_lens": CU_SEQ_LENS}.items():
            if not (options or positions_name):
                continue
            uncached = _try(
                lambda model, options=options: hidden(model, ids, POSITIONS, use_cache=False, **options), eager
            )
            if uncached is None:
                continue
            result, calls = self._ours(lambda model, options=options: hidden(model, ids, POSITIONS, **options), ours)
            separable = _error(alone, uncached) <= TOLERANCE
            separable |= calls > 0 and any(_error(alone, each) <= TOLERANCE for each in masked)
            if separable:
                self._judge(kind, ours, result, alone)
            else:
                self._judge(kind + ", with state", ours, result, alone, uncached, *masked)


def _parts(model):
    """Models before the models inside them."""
    return {name: each for name, each in model.named_modules() if isinstance(each, transformers.PreTrainedModel)}


def compare(model_type):
    """A Comparison, or the reason why no tiny model of this type runs under "eager"."""
    reason, best, most = None, None, 0
    for plan in any_model.PLANS:
        try:
            eager = any_model.build_random(model_type, plan)
        except Exception as error:
            reason = reason or f"{type(error).__name__}: {error}"
            continue
        ours = any_model.build(model_type, plan, "attnmux")
        ours.load_state_dict(eager.state_dict())
        comparison, done, ours_parts = Comparison(), set(), _parts(ours)
        for name, part in _parts(eager).items():
            if id(part.config) not in done and comparison.part(part, ours_parts[name]):
                done.add(id(part.config))
        if comparison.wrong or len(done) > most:
            best, most = comparison, len(done)
        texts = {id(part.config) for part in _parts(eager).values() if "input_ids" in _names(part)}
        if comparison.wrong or (done and texts <= done):
            break
        reason = "no input was found for it"
    return best or reason
