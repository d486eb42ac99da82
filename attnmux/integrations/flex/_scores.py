"""A traced `score_mod` as our own changes to the scores: a scale, a softcap, ALiBi and a bias, in that order."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux.backends._tile_mask import SIDE
from attnmux.dispatch.masks.mods import along_diagonals, tabulate
from attnmux.integrations.flex._patterns import follows_distance
from attnmux.integrations.flex._room import Room, Unserved
from attnmux.integrations.flex._trace import (
    AXES,
    BATCH,
    HEAD,
    KEY,
    QUERY,
    SCORE,
    Symbol,
    as_mod,
    input_name,
    inputs_of,
    operands,
    sizes_read,
)
from attnmux.problem import stats_dtype


class Term(NamedTuple):
    weight: float
    value: Any  # a symbol that is free of the score, a captured tensor or a number
    selects: bool = False  # the value is 0 or -inf, and -inf replaces the earlier terms, which may be NaN there


class Form(NamedTuple):
    """gain * score + terms or, with `inner`, gain * tanh(inner * score) + terms."""

    gain: float = 1.0
    inner: float | None = None
    terms: tuple[Term, ...] = ()

    def times(self, factor: float) -> "Form":
        terms = tuple(term._replace(weight=term.weight * factor) for term in self.terms)
        return Form(self.gain * factor, self.inner, terms)

    def plus(self, weight: float, value: Any, selects: bool = False) -> "Form":
        return self._replace(terms=(*self.terms, Term(weight, value, selects)))

    @property
    def scale_factor(self) -> float:
        return self.gain if self.inner is None else self.gain * self.inner

    @property
    def softcap(self) -> float | None:
        return None if self.inner is None else abs(self.gain)


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and 0 < abs(value) < math.inf


def _hides(value: Any) -> bool:
    return type(value) is float and value == -math.inf


def _hiding(condition: Symbol, hides_where: bool) -> Symbol:
    values = (-math.inf, 0.0) if hides_where else (0.0, -math.inf)
    return Symbol(condition.node.tape, "where", torch.where, (condition, *values))


def form_of(symbol: Symbol) -> Form:
    """Follows the result back to the score, which may be used only once."""
    if input_name(symbol) == SCORE:
        return Form()
    name, args = symbol.node.name, operands(symbol, symbol.node.name)
    places = [place for place, each in enumerate(args) if SCORE in inputs_of(each)]
    if len(places) != 1 or not isinstance(args[places[0]], Symbol):
        step = "uses the score other than once in" if args else "gives keywords to"
        raise Unserved(f"score_mod {step} {name}")
    form, is_first = form_of(args[places[0]]), places == [0]
    match name, [each for place, each in enumerate(args) if place != places[0]]:
        case "neg", []:
            return form.times(-1)
        case "float", [] if symbol.node.tape.score_dtype == torch.float32:
            return form
        case "to", [torch.dtype() as dtype] if dtype == symbol.node.tape.score_dtype:
            return form
        case "mul", [factor] if _is_factor(factor):
            return form.times(factor)
        case "truediv", [divisor] if is_first and _is_factor(divisor):
            return form.times(1 / divisor)
        case "add", [term]:
            return form.plus(1, term)
        case "sub", [term]:
            return form.plus(-1, term) if is_first else form.times(-1).plus(1, term)
        case "tanh", [] if form.inner is None and not form.terms:
            return Form(1.0, form.gain)
        case "where", [Symbol() as condition, fill] if _hides(fill) and symbol.node.function is torch.where:
            return form.plus(1, _hiding(condition, places == [2]), selects=True)
        case "masked_fill", [Symbol() as condition, fill] if _hides(fill) and is_first:
            return form.plus(1, _hiding(condition, True), selects=True)
    raise Unserved(f"score_mod has a {name} that is no scale, softcap or bias, in that order")


def _factors(term: Term) -> tuple[float, list[Any]]:
    """A term as a number times the rest of its factors."""
    weight, value, _ = term
    if _is_factor(value):
        return weight * value, []
    if len(args := operands(value, "neg")) == 1:
        return _factors(Term(-weight, args[0]))
    if len(args := operands(value, "truediv")) == 2 and _is_factor(args[1]):
        return _factors(Term(weight / args[1], args[0]))
    if len(args := operands(value, "mul")) == 2:
        weight, first = _factors(Term(weight, args[0]))
        weight, second = _factors(Term(weight, args[1]))
        return weight, first + second
    return weight, [value]


def _distance_sign(value: Any, is_within_causal: bool) -> int:
    """1 or -1 if this is that multiple of |query - key| wherever a key is seen, and else 0."""
    if len(args := operands(value, "abs")) == 1:
        return abs(_distance_sign(args[0], True))
    order = tuple(map(input_name, operands(value, "sub")))
    return {(QUERY, KEY): 1, (KEY, QUERY): -1}.get(order, 0) if is_within_causal else 0  # type: ignore[arg-type]


def _indexed_view(symbol: Symbol, sizes: tuple[int, ...]) -> Tensor | None:
    """A captured tensor as a (B, H, Sq, Sk) view, if the symbol only indexes it, by axes in that order and integers."""
    tensor: Any = symbol
    indices: list[Any] = []
    while args := operands(tensor, "getitem"):
        tensor, indices = args[0], [*(args[1] if isinstance(args[1], tuple) else args[1:]), *indices]
    axes = [input_name(each) for each in indices if type(each) is not int]
    if isinstance(tensor, Symbol) or tensor.dim() != len(indices) or axes != [a for a in AXES if a in axes]:
        return None
    view = tensor[tuple(each if type(each) is int else slice(sizes[AXES.index(each.node.name)]) for each in indices)]
    view = view[tuple(slice(None) if axis in axes else None for axis in AXES)]
    return view if view.shape == sizes_read(symbol.node.inputs, sizes) else None


def _needs_gradient(tensor: Tensor) -> bool:
    """Under a transform, `requires_grad` speaks only for the innermost one."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad or (inner is not tensor and _needs_gradient(inner))


class Biases:
    """Evaluates the terms of one call, each over only the axes that it reads."""

    def __init__(self, sizes: tuple[int, ...], query: Tensor, room: Room) -> None:
        self._room = room
        self._sizes, self._device, self._dtype = sizes, query.device, stats_dtype(query.dtype)
        self._readable_dtypes = query.dtype, torch.float32

    def _table(self, value: Any, by_distance: bool = False) -> Tensor:
        sizes = sizes_read(inputs_of(value), self._sizes)
        if by_distance and inputs_of(value) & {QUERY, KEY}:
            sizes = *sizes[:2], 1, sum(self._sizes[2:]) - 1
            table = tabulate(along_diagonals(as_mod(value), *self._sizes[2:]), sizes, self._device)
        elif not isinstance(value, Symbol):
            table = torch.zeros(1, 1, 1, 1, dtype=self._dtype, device=self._device) + value
        elif (view := _indexed_view(value, self._sizes)) is not None:
            table = view
        else:
            self._room.check_floats(sizes)
            table = tabulate(as_mod(value), sizes, self._device)
        if table.shape != sizes:
            raise TypeError("score_mod must add one number to a score, but adds a tensor of several")
        return table

    def _slopes(self, term: Term, is_within_causal: bool) -> Tensor | None:
        weight, factors = _factors(term)
        per_score = [each for each in factors if inputs_of(each) - {BATCH, HEAD}]
        if len(per_score) != 1 or not (sign := _distance_sign(per_score[0], is_within_causal)):
            return None
        slopes = torch.full((1, 1), -sign * weight, dtype=self._dtype, device=self._device)
        for factor in factors:
            slopes = slopes if factor is per_score[0] else slopes * self._table(factor)[..., 0, 0].to(self._dtype)
        return None if _needs_gradient(slopes) else slopes  # ours take no gradient, but a bias does

    def take_slopes(self, terms: tuple[Term, ...], is_within_causal: bool) -> tuple[Tensor | None, tuple[Term, ...]]:
        """The slopes of the first term that is ALiBi, and the other terms."""
        for place, term in enumerate(terms):
            if (slopes := self._slopes(term, is_within_causal)) is not None:
                return slopes, terms[:place] + terms[place + 1 :]
        return None, terms

    def are_better_by_distance(self, terms: tuple[Term, ...], mask_shape: tuple[int, ...]) -> bool:
        """A float mask that is no larger than the query is as good, and has kernels for few queries too."""
        inputs = frozenset().union(*(inputs_of(term.value) for term in terms))
        per_score = [term.value for term in terms if inputs_of(term.value) & {QUERY, KEY}]
        if not per_score or not all(map(follows_distance, per_score)) or min(self._sizes[2:]) <= SIDE:
            return False
        return not self._room.holds_floats(torch.broadcast_shapes(sizes_read(inputs, self._sizes), mask_shape))

    def sum_of(self, terms: tuple[Term, ...], by_distance: bool) -> Tensor | None:
        """A lone indexed tensor is not copied."""
        bias = None
        for term in terms:
            table = self._table(term.value, by_distance)
            if not by_distance and (bias is not None or term.weight != 1 or table.dtype not in self._readable_dtypes):
                self._room.check_floats(table.shape, () if bias is None else bias.shape)
            table = table if term.weight == 1 else table.to(self._dtype) * term.weight
            if bias is None:
                bias = table
            else:
                bias, table = bias.to(self._dtype), table.to(self._dtype)
                bias = bias.where(table == 0, table) if term.selects else bias + table
        return bias if bias is None or bias.dtype in self._readable_dtypes else bias.to(self._dtype)
