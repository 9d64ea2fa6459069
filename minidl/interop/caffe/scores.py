"""Caffe's losses, and its one metric."""

from collections.abc import Callable
from typing import Any

from minidl import layers as core
from minidl.graph.shapes import describe, row_size
from minidl.interop.caffe import layers as own, weighted
from minidl.interop.caffe.builder import Builder
from minidl.interop.caffe.schema import Message, choice
from minidl.layers import Loss
from minidl.layers.scores import same_rows


def _ignored(options: Message) -> int | None:
    return options.ignore_label if options.HasField("ignore_label") else None


def accuracy(b: Builder) -> None:
    b.takes([2], [0, 1])
    options = b.source.accuracy_param
    weighted.on_channels(b, options)
    b.add(core.Accuracy, top_k=options.top_k, ignore_label=_ignored(options))


def _loss(b: Builder, kind: type[Loss], inputs: int = 2, **arguments: Any) -> None:
    b.takes([inputs], [0, 1])
    b.add(kind, weight=(b.source.loss_weight or [1])[0], **arguments)


def _normalization(b: Builder, *supported: str) -> str:
    """The first of those `supported` is the default."""
    options, mode = b.source.loss_param, supported[0]
    if options.HasField("normalization"):
        mode, field = choice(options, "normalization"), f"normalization: {choice(options, 'normalization')}"
    elif options.HasField("normalize"):
        mode, field = "VALID" if options.normalize else "BATCH_SIZE", f"normalize: {str(options.normalize).lower()}"
    if mode not in supported:
        b.refuse(f"`{field}` in this loss", f"Use `normalization: {supported[0]}`, and scale it with `loss_weight`.")
    return mode


def _softmax_loss(b: Builder) -> None:
    weighted.on_channels(b, b.source.softmax_param)
    mode, ignored = _normalization(b, "VALID", "BATCH_SIZE", "FULL"), _ignored(b.source.loss_param)
    if mode == "VALID":
        _loss(b, core.SoftmaxLoss, ignore_label=ignored)
    else:
        _loss(b, own.CaffeSoftmaxLoss, ignore_label=ignored, over="positions" if mode == "FULL" else "rows")


def _matched(b: Builder) -> list[str]:
    """The two bottoms. Caffe compares their sizes and not their shapes."""
    b.takes([2], [0, 1])
    prediction, target = b.bottoms
    if same_rows(b.shape, b.shapes[target]) or row_size(b.shape) != row_size(b.shapes[target]):
        return [prediction, target]
    name = f"{b.name}:target"
    b.add(core.Reshape, name=b.helper(name), bottoms=[target], tops=[top := b.spare(name)], shape=b.shape[1:])
    return [prediction, top]


def _sigmoid_loss(b: Builder) -> None:
    _normalization(b, "BATCH_SIZE")
    ignored = _ignored(b.source.loss_param)
    _loss(b, core.BinaryCrossEntropyLoss, bottoms=_matched(b), ignore_label=ignored, soft_labels=ignored is None)


def _contrastive_loss(b: Builder) -> None:
    if b.source.contrastive_loss_param.legacy_version:
        b.refuse("`legacy_version: true`")
    _loss(b, core.ContrastiveLoss, inputs=3, margin=b.source.contrastive_loss_param.margin)


def _of_rows(b: Builder, kind: type[Loss], **arguments: Any) -> None:
    """A loss for which Caffe takes all of a row as the scores of one label."""
    if row_size(b.shape) != row_size(b.shape[:2]):
        b.refuse(f"scores of the shape {describe(b.shape)} in this loss", "Flatten them first.")
    _loss(b, kind, **arguments)


LOSSES: dict[str, Callable[[Builder], None]] = {
    "ContrastiveLoss": _contrastive_loss,
    "EuclideanLoss": lambda b: _loss(b, core.SquareLoss, bottoms=_matched(b)),
    "HingeLoss": lambda b: _of_rows(b, core.HingeLoss, norm=b.source.hinge_loss_param.norm),
    "MultinomialLogisticLoss": lambda b: _of_rows(b, core.MultinomialLogisticLoss),
    "SigmoidCrossEntropyLoss": _sigmoid_loss,
    "SoftmaxWithLoss": _softmax_loss,
}
