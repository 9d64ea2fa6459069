"""The `classes` of a net: the labels' own values, as a list, or as a dict of lists by label blob."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.arguments import require
from minidl.data import Labels
from minidl.errors import ConfigError, did_you_mean
from minidl.wiring import Graph

Classes = list[Any] | dict[str, list[Any]] | None


def as_classes(classes: Any) -> Classes:
    if isinstance(classes, Mapping):
        return {top: _class_list(each) for top, each in classes.items()}
    return None if classes is None else _class_list(classes)


def _class_list(classes: Any) -> list[Any]:
    listed = list(classes) if isinstance(classes, list | tuple | range) or np.ndim(classes) == 1 else []
    valid = listed and all(isinstance(each, str | bytes | int | float | np.generic) for each in listed)
    require(None, "classes", classes, valid, "a list with the label of each class in order, such as [-1, 1]")
    return list(Labels(len(listed), classes=listed).classes or ())


def check_classes(classes: Classes, graphs: Sequence[Graph]) -> None:
    labels = {top: None for graph in graphs for top in graph.labels}
    if isinstance(classes, dict):
        for top in classes:
            if top not in labels:
                raise ConfigError(f"classes has the key {top!r}, which is no label blob. {did_you_mean(top, labels)}")
    elif classes and len(labels) > 1:
        example = ", ".join(f"{top!r}: […]" for top in labels)
        raise ConfigError(f"The net has several label blobs, so classes must be a dict: classes={{{example}}}.")
    elif classes and not labels and any(graph.scores for graph in graphs):
        raise ConfigError("classes is given, but no loss or metric reads class labels from the data. Leave it out.")


def classes_of(top: str | None, classes: Classes) -> list[Any] | None:
    return classes.get(top or "") if isinstance(classes, dict) else classes


def expected_labels(graph: Graph, classes: Classes) -> dict[str, Labels]:
    return {top: replace(labels, classes=classes_of(top, classes)) for top, labels in graph.labels.items()}


def label_array(classes: list[Any]) -> np.ndarray:
    """NumPy's own choice of type would round large integers to float64, and so merge them."""
    if (array := np.array(classes)).tolist() == classes:
        return array
    return np.array(classes, np.uint64 if all(type(each) is int and 0 <= each < 2**64 for each in classes) else object)
