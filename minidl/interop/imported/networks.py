"""Normalisation, noise, embeddings, recurrence and attention, on the functions of minidl's own layers."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, ops, primitives
from minidl.interop.imported.arithmetic import along, cast, reduce, where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.faults import check_index
from minidl.interop.imported.structure import concatenate, expand, full, sliced, split, take
from minidl.interop.imported.tensor import BATCH, Stored, Tensor, Unsupported, by_rows, each, spelled, tensor
from minidl.layers import dot_product, group_norm as grouping, normalization, recurrent


def is_training() -> bool:
    return CONTEXT.get().scope.training


def batch_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, eps: float, kept: Any, training: bool
) -> Tensor:
    """Along axis 1. With `training`, the running statistics keep the fraction `kept`, unless they are frozen."""
    scope = CONTEXT.get().scope
    tracked = all(isinstance(state, Stored) and not state.learnt for state in (mean, variance))
    from_batch = mean is None or (training and tracked and not scope.is_frozen(mean.name))
    if from_batch and not training:
        raise Unsupported("without running statistics, a row's result would depend on its batch.")
    x, at = x.with_rows().single(1)
    shape = tuple(size if axis == at else 1 for axis, size in enumerate(x.blob.shape))
    affine, running = [], []
    if scale is not None or bias is not None:
        given = (full([x.shape[1]], usual) if v is None else tensor(v) for v, usual in [(scale, 1.0), (bias, 0.0)])
        affine = [ops.reshape(values.plain(), shape) for values in given]
    if mean is not None:
        # A module that is called twice updates its statistics in turn.
        running = [state.make(state.shape) if tracked else tensor(state).plain() for state in (mean, variance)]
    y = normalization.batch_norm(scope, x.blob, at, affine, running, eps=eps, momentum=kept, from_batch=from_batch)
    return x.like(y)


def layer_norm(x: Tensor, axes: Sequence[int], scale: Any, bias: Any, eps: float) -> Tensor:
    """`scale` and `bias` broadcast against `x`."""
    y = x.like(normalization.standardized(x.blob, sorted(x.within_rows(axes)), eps))
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def inverse_root(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """Of the mean square along these axes, as in an RMS norm."""
    return each(lambda squares: 1 / ops.sqrt(squares + eps), reduce(ops.mean, x * x, axes, keepdims=True))


def group_norm(x: Tensor, groups: int, scale: Any, bias: Any, eps: float) -> Tensor:
    """`scale` and `bias` have one value for each channel."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"{groups} groups do not divide the channels of {spelled(x.shape)}.")
    return by_rows(lambda x: grouping.group_norm(x, groups, eps, _plain(scale), _plain(bias)), x)


def _plain(values: Any) -> Any:
    if values is not None and tensor(values).has_rows:
        raise Unsupported("its weights differ from row to row.")
    return None if values is None else tensor(values).plain()


def prelu(x: Tensor, slope: Any) -> Tensor:
    """`slope` broadcasts against `x`."""
    return each(lambda x, slope: ops.where(x > 0, x, x * slope), x, slope)


def random(like: Tensor, normal: bool = False) -> Tensor:
    """Uniform in [0, 1), or normal. Each row has draws of its own."""
    like, scope = like.with_rows(), CONTEXT.get().scope
    return Tensor((scope.normal if normal else scope.uniform)(like.blob.shape), like.axes)


def kept(like: Tensor, ratio: float) -> Tensor:
    """0 with the chance `ratio`, and otherwise 1."""
    return each(lambda draws: draws >= round(ratio * 2**24) / 2**24, random(like))


def drops(ratio: float, training: bool) -> bool:
    """Dropout also acts when `predict` is asked for samples."""
    return bool(ratio and (training or CONTEXT.get().scope.sampling))


def dropout(x: Tensor, ratio: float, training: bool, axes: int | None = None) -> Tensor:
    """With `axes`, it draws for that many first axes only, and so drops whole channels."""
    if not drops(ratio, training):
        return x
    like = x if axes is None else full([*x.shape[:axes], *[1] * (x.ndim - axes)], 0.0)
    return x * kept(like, ratio) * (1 / (1 - ratio) if ratio < 1 else 0.0)


def embedding(table: Any, tokens: Any, unlearnt: int | None = None) -> Tensor:
    """Where the tokens come from the data, others than the table has are refused. Entry `unlearnt` gets no gradient."""
    y = take(table, tokens, 0)
    if isinstance(tokens, Tensor):
        scope, source = CONTEXT.get().scope, tokens.blob
        while source not in scope.sources and _keeps_values(source):
            source = source.inputs[0]
        if source in scope.sources:
            scope.expect_tokens(source, table.shape[0])
        else:
            check_index(tokens, -table.shape[0], table.shape[0])
    if unlearnt is None:
        return y
    return where(each(ops.equal, along(tokens, -2, y), unlearnt), each(ops.stop_gradient, y), y)


def _keeps_values(x: Blob) -> bool:
    return isinstance(x.primitive, primitives.Rearrange | primitives.Reshape) or x.primitive == primitives.Map("to_int")


def recur(
    cell: recurrent.Cell, x: Tensor, weights: Sequence[Any], start: Sequence[Any] | None, reverse: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. From `(batch, time, features)`: `(batch, time, width)` and the final state.

    `weights` are `weight_ih`, `weight_hh`, and `bias_ih` and `bias_hh` or None, with gates in PyTorch's order. `start`
    has the hidden values, and an LSTM's cell, each `(batch, width)`.
    """
    blobs, x = list(map(_plain, weights)), x.transposed([0, 2, 1]).with_rows()
    width, states = blobs[1].shape[1], 2 if cell == "lstm" else 1
    if x.shape[0] in (1, BATCH):
        firsts = start and [by_rows(lambda first: first, expand(first, (x.shape[0], width))).blob for first in start]
        x = by_rows(lambda x: x, x)
        sequence, state = recurrent.recur(cell, x.blob, *blobs, start=firsts, reverse=reverse)
        return Tensor(sequence, [x.axes[0], (2,), (1,)]), [Tensor(final, [x.axes[0], (1,)]) for final in state]

    # `by_rows` takes one blob and gives one, so the states travel as more channels.
    def packed(x: Blob) -> Blob:
        firsts = [x[:, n * width : (n + 1) * width, 0] for n in range(states)]
        sequence, state = recurrent.recur(cell, x[:, states * width :], *blobs, start=firsts, reverse=reverse)
        return ops.concatenate([sequence, *(ops.broadcast(final[..., None], sequence.shape) for final in state)], 1)

    first = [expand(along(h, 1, x), (x.shape[0], width, x.shape[2])) for h in start or [0.0] * states]
    whole, *finals = split(by_rows(packed, concatenate([*first, x], 1)), 1, [width] * (1 + states))
    return whole.transposed([0, 2, 1]), [sliced(final, 2, 0, 1).reshaped(final.shape[:2]) for final in finals]


def advanced(cell: recurrent.Cell, state: Sequence[Tensor], driven: Tensor, recurring: Tensor) -> list[Tensor]:
    """One step of a cell. All are `(batch, …)`."""
    first, *blobs = (by_rows(lambda x: x, expand(x, (driven.shape[0], 1))) for x in (driven, recurring, *state))
    if first.blob.ndim != 2:
        raise Unsupported(f"it needs the rows alone on the first axis, not {spelled(driven.shape)}.")
    return list(map(first.like, recurrent.advanced(cell, tuple(x.blob for x in blobs[1:]), first.blob, blobs[0].blob)))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Each is `(…, positions, features)`. `mask` is added to the scores, or is true where a key may be seen."""
    if mask is not None:
        mask = where(mask, 0.0, -np.inf) if tensor(mask).kind == "bool" else cast(mask, "float").with_rank(2)
    given = [queries, keys, values] + ([] if mask is None else [mask])
    rank = max(x.ndim for x in given)
    given = [x.with_rank(rank) for x in given]
    # All axes before the positions are the rows and the heads.
    offered = ([x.factors(axis) for x in given] for axis in range(rank - 2))
    by_axis = [max(choices, key=lambda sizes: (BATCH in sizes, prod(sizes) != 1)) for choices in offered]
    shape, factors = list(map(prod, by_axis)), [size for sizes in by_axis for size in sizes]
    heads = prod(size for size in factors if size != BATCH)

    def by_head(x: Tensor) -> Blob:
        x.within_rows([-2, -1])
        if x is given[-1] and len(given) == 4 and prod(x.shape[:-2]) in (1, BATCH):
            return x.reshaped([*[BATCH] * (x.rows_axis is not None), 1, *x.shape[-2:]]).plain()
        x = expand(x, (*shape, 1, 1)).with_rows().reshaped([*factors, *x.shape[-2:]])
        x = x.transposed(sorted(range(x.ndim), key=lambda axis: axis != x.rows_axis))
        return x.reshaped([*[BATCH] * (BATCH in factors), heads, *x.shape[-2:]]).plain()

    blobs = list(map(by_head, given))
    options: Any = {"causal": causal, "scale": scale, "dropout": dropout, "uniform": CONTEXT.get().scope.uniform}
    y = dot_product.attend(*blobs[:3], mask=None if mask is None else blobs[3], **options)
    y = ops.reshape(y, (ROWS, *(size for size in factors if size != BATCH), *y.shape[2:]))
    others = iter(range(1, y.ndim))
    axes = [[0] if size == BATCH else [next(others)] for size in (*factors, *y.shape[-2:])]
    return Tensor(y, axes).reshaped([*shape, *y.shape[-2:]])
