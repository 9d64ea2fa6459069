"""Scaled dot-product attention, in memory that grows with the length and not with its square."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.graph import ROWS, Blob, ops
from minidl.graph.blob import with_rank
from minidl.graph.primitives import Override
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import capacity

MOST_SCORES = 256 * 256  # of one head; with more, the queries are taken in blocks
QUERY_BLOCK = 48
_LEAST_FLOAT = float(np.finfo(np.float32).min)
_PRIME = 32749  # the greatest for which a sum of two products of residues fits in int32


def attend(
    queries: Blob,
    keys: Blob,
    values: Blob,
    *,
    mask: Blob | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    uniform: Callable[[Sequence[int]], Blob] | None = None,
) -> Blob:
    """`softmax(scale * queries @ keys.T + mask) @ values`. Each is `(rows, heads, positions, features)`.

    `mask` broadcasts to `(rows, heads, queries, keys)`; a query that it leaves no key gives 0. With `causal`, query i
    sees keys 0 to i. `dropout` zeroes that fraction of the softmax's results, and needs `uniform=scope.uniform`.
    """
    queries = queries * (queries.shape[3] ** -0.5 if scale is None else scale)
    query_codes = key_codes = None
    if dropout:
        assert uniform is not None
        query_codes, key_codes = (ops.to_int(uniform((*x.shape[:3], 2)) * _PRIME) for x in (queries, keys))
    mask = None if mask is None else with_rank(mask, 4)
    asked = _Queries(queries, mask, ops.positions(queries, 2) if causal else None, query_codes)
    memory = _Memory(keys, values, key_codes, dropout)
    in_blocks = capacity(queries.shape[2]) > max(QUERY_BLOCK, MOST_SCORES // capacity(keys.shape[2]))
    (result, shift, inverse), _ = _by_blocks(asked, memory, _Memory.result) if in_blocks else memory.result(asked)
    asked = asked._replace(shift=shift, inverse=inverse)
    inputs = [queries, keys, values] + ([] if mask is None else [mask])
    return ops.with_gradient(result, inputs, _Gradient(asked, memory, result, in_blocks))


def unblocked(blob: Blob) -> Blob:
    """For `Step.rewritten`, as the first pass: attention as a plain softmax of all scores, which fits any length."""
    if not (isinstance(blob.primitive, Override) and isinstance(rule := blob.primitive.rule, _Gradient)):
        return blob
    _, queries, keys, values, *mask = blob.inputs
    asked = rule.asked._replace(queries=queries, mask=mask[0] if mask else None)
    scores = replace(rule.memory, keys=keys).scores(asked)
    weights = ops.softmax(ops.maximum(scores, _LEAST_FLOAT) if mask else scores, 3)
    result = ops.einsum(
        "rhqk,rhkd->rhqd", weights * rule.memory.kept(asked) if rule.memory.dropout else weights, values
    )
    return result * (ops.max(scores, 3, keepdims=True) > -math.inf) if mask else result


class _Queries(NamedTuple):
    """All that has an axis of queries, which is axis 2."""

    queries: Blob
    mask: Blob | None
    positions: Blob | None  # if causal
    codes: Blob | None  # for dropout
    shift: Blob | None = None  # the softmax is exp(scores - shift) * inverse
    inverse: Blob | None = None
    gradient: Blob | None = None  # of the result
    along: Blob | None = None  # the product of the result and its gradient


_Parts = tuple[list[Blob], list[Blob]]
"""Blobs with an axis of queries, and blobs that are sums over the queries."""


@dataclass(frozen=True)
class _Memory:
    keys: Blob
    values: Blob
    codes: Blob | None
    dropout: float

    def result(self, asked: _Queries) -> _Parts:
        """The result, `shift` and `inverse`. The results are fewer than the scores, so they are what is divided."""
        scores = self.scores(asked)
        # The two bounds act only where a mask leaves no key.
        shift = ops.maximum(ops.max(scores, 3, keepdims=True), _LEAST_FLOAT)
        powers = ops.exp(scores - shift)
        inverse = 1 / ops.maximum(ops.sum(powers, 3, keepdims=True), 0.5)
        return [ops.einsum("rhqk,rhkd->rhqd", powers * self.kept(asked), self.values) * inverse, shift, inverse], []

    def gradients(self, asked: _Queries) -> _Parts:
        """Those of the queries and of any mask's scores, and those of the keys and values."""
        shift, inverse = asked.shift, asked.inverse
        assert shift is not None and inverse is not None and asked.gradient is not None and asked.along is not None
        powers, kept = ops.exp(self.scores(asked) - shift), self.kept(asked)
        g = asked.gradient * inverse
        scores = powers * (ops.einsum("rhqd,rhkd->rhqk", g, self.values) * kept - asked.along * inverse)
        by_query = [ops.einsum("rhqk,rhkd->rhqd", scores, self.keys)] + ([] if asked.mask is None else [scores])
        return by_query, [
            ops.einsum("rhqk,rhqd->rhkd", *pair) for pair in [(scores, asked.queries), (powers * kept, g)]
        ]

    def scores(self, asked: _Queries) -> Blob:
        scores = ops.einsum("rhqd,rhkd->rhqk", asked.queries, self.keys)
        if asked.mask is not None:
            scores = scores + asked.mask
        if asked.positions is not None:
            scores = ops.where(ops.positions(scores, 3) <= asked.positions, scores, -math.inf)
        return scores

    def kept(self, asked: _Queries) -> Blob | float:
        """Each pair's draw is a universal hash of its query's and its key's, so that any block can be drawn again."""
        if asked.codes is None or self.codes is None:
            return 1
        first, second = (asked.codes[..., n, None] * self.codes[:, :, None, :, n] for n in range(2))
        return ((first + second) % _PRIME >= round(self.dropout * _PRIME)) * (1 / (1 - self.dropout))


@dataclass(frozen=True, eq=False)
class _Gradient:
    asked: _Queries
    memory: _Memory
    result: Blob
    in_blocks: bool

    def __call__(self, g: Blob) -> list[Blob]:
        asked = self.asked._replace(gradient=g, along=ops.sum(g * self.result, 3, keepdims=True))
        if self.in_blocks:
            by_query, by_key = _by_blocks(asked, self.memory, _Memory.gradients, has_sums=True)
        else:
            by_query, by_key = self.memory.gradients(asked)
        return [by_query[0], *by_key, *by_query[1:]]


def _by_blocks(
    asked: _Queries, memory: _Memory, function: Callable[[_Memory, _Queries], _Parts], has_sums: bool = False
) -> _Parts:
    """`function` of each block of each head's queries. One head's fit in the cache, and heads run side by side."""
    heads = []
    for head in range(asked.queries.shape[1]):

        def own(x: Any, head: int = head) -> Any:
            return x if x is None or x.shape[1] == 1 else x[:, head : head + 1]

        mine = _Memory(own(memory.keys), own(memory.values), own(memory.codes), memory.dropout)
        zeros = [ops.full((ROWS, *x.shape[1:]), 0) for x in (mine.keys, mine.values) if has_sums]
        heads.append(_scanned(_Queries(*map(own, asked)), partial(function, mine), zeros))
    by_query, sums = (
        [ops.concatenate(blobs, 1) for blobs in zip(*part, strict=True)] for part in zip(*heads, strict=True)
    )
    return by_query, sums


def _scanned(asked: _Queries, function: Callable[[_Queries], _Parts], zeros: Sequence[Blob]) -> _Parts:
    length = asked.queries.shape[2]
    count = ceil_div(capacity(length), QUERY_BLOCK)

    def resized(x: Blob, size: int) -> Blob:
        return ops.crop(x, [0] * 4, (*x.shape[:2], size, x.shape[3]))

    def step(totals: tuple[Blob, ...], blocks: tuple[Blob, ...]) -> _Parts:
        outputs, terms = function(asked._replace(**dict(zip(cut, blocks, strict=True))))
        return [total + term for total, term in zip(totals, terms, strict=True)], outputs

    cut = {
        name: ops.reshape(resized(x, count * QUERY_BLOCK), (*x.shape[:2], count, QUERY_BLOCK, x.shape[3]))
        for name, x in asked._asdict().items()
        if x is not None and x.shape[2] != 1
    }
    totals, stacks = ops.scan(step, list(zeros), list(cut.values()), axis=2, hoist=False)
    joined = (ops.reshape(y, (*y.shape[:2], count * QUERY_BLOCK, y.shape[4])) for y in stacks)
    return [resized(y, length) for y in joined], list(totals)
