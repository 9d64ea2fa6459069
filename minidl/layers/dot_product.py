"""Scaled dot-product attention, in memory that grows with the length and not with its square."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minidl.graph import ROWS, Blob, ops
from minidl.graph.blob import with_rank
from minidl.graph.primitives import Override
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import capacity

MOST_SCORES = 512 * 512  # of one head; with more, the queries are taken in blocks
QUERY_BLOCK = 64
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
    (result,) = (
        _by_blocks(asked, lambda block: ([memory.result(block)], []))[0] if in_blocks else [memory.result(asked)]
    )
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
    gradient: Blob | None = None  # of the result
    along: Blob | None = None  # the product of the result and its gradient


@dataclass(frozen=True)
class _Memory:
    keys: Blob
    values: Blob
    codes: Blob | None
    dropout: float

    def result(self, asked: _Queries) -> Blob:
        powers, inverse = self.softmax(asked)
        return ops.einsum("rhqk,rhkd->rhqd", powers * self.kept(asked), self.values) * inverse

    def gradients(self, asked: _Queries) -> tuple[list[Blob], list[Blob]]:
        """Those of the queries and of any mask's scores, and those of the keys and values."""
        assert asked.gradient is not None and asked.along is not None
        (powers, inverse), kept = self.softmax(asked), self.kept(asked)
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

    def softmax(self, asked: _Queries) -> tuple[Blob, Blob]:
        """As two factors, so that the division is done on the results, which are fewer than the scores."""
        scores = self.scores(asked)
        # The two bounds act only where a mask leaves no key.
        powers = ops.exp(scores - ops.maximum(ops.max(scores, 3, keepdims=True), _LEAST_FLOAT))
        return powers, 1 / ops.maximum(ops.sum(powers, 3, keepdims=True), 0.5)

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
            zeros = [ops.full((ROWS, g.shape[1], *x.shape[2:]), 0) for x in (self.memory.keys, self.memory.values)]
            by_query, by_key = _by_blocks(asked, self.memory.gradients, zeros)
        else:
            by_query, by_key = self.memory.gradients(asked)
        return [by_query[0], *by_key, *by_query[1:]]


def _by_blocks(
    asked: _Queries, function: Callable[[_Queries], tuple[list[Blob], list[Blob]]], zeros: Sequence[Blob] = ()
) -> tuple[list[Blob], list[Blob]]:
    """`function` of each block of queries. Its first results are joined again, and its second ones added to `zeros`."""
    length = asked.queries.shape[2]
    count = ceil_div(capacity(length), QUERY_BLOCK)

    def resized(x: Blob, size: int) -> Blob:
        return ops.crop(x, [0] * 4, (*x.shape[:2], size, x.shape[3]))

    def step(totals: tuple[Blob, ...], blocks: tuple[Blob, ...]) -> tuple[list[Blob], list[Blob]]:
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
