"""The subscripts of an einsum, as a label for each axis."""

import re
from collections import Counter
from collections.abc import Sequence

from minidl.errors import ShapeError
from minidl.graph.shapes import Shape, describe

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse_einsum(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. The axes under `...` are numbered from the last."""

    def wrong(why: str) -> ShapeError:
        return ShapeError(f"einsum({subscripts!r}) of {' and '.join(map(describe, shapes)) or 'nothing'}: {why}.")

    def labels(term: str, rank: int, unnamed: int | None = None) -> list[str]:
        if not (found := _TERM.fullmatch(term)):
            raise wrong(f"{term!r} may hold only letters and one '...'")
        before, dots, after = found.groups()
        count = rank - len(before + after) if unnamed is None else unnamed
        return [*before, *(map(str, range(-count, 0)) if dots else []), *after]

    left, arrow, right = str(subscripts).replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(shapes):
        raise wrong(f"the subscripts are for {len(terms)} operands")
    inputs = [labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    for term, each, shape in zip(terms, inputs, shapes, strict=True):
        if len(each) != len(shape):
            raise wrong(f"{term!r} must have one letter for each axis of {describe(shape)}, the rows included")
    counts = Counter(label for each in inputs for label in each)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = labels(right, 0, unnamed=sum(not label.isalpha() for label in counts))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise wrong("each letter of the result must appear in it once, and in some operand")
    return inputs, output
