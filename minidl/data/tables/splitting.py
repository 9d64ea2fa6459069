"""Which rows to hold out, so that they stand for new ones."""

from collections.abc import Iterable

import numpy as np
import xxhash

SAMPLE_VALUES = 2**20
MOST_COLUMNS = 2**11  # longer rows are not equal by chance


def held_out(
    share: float, rows: int, strata: np.ndarray | None = None, groups: np.ndarray | None = None, seed: int = 0
) -> np.ndarray:
    """A mask of about that share of the rows, and of each class in `strata`. Both arrays hold codes from 0.

    It takes whole groups, and two at least if it can. One group of each class always stays behind.
    """
    groups = np.arange(rows) if groups is None else groups
    strata = np.zeros(rows, int) if strata is None else strata
    sizes, wanted = np.bincount(groups), share * rows
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    kinds = np.full(len(sizes), len(rarity))
    np.minimum.at(kinds, groups, rarity[strata])  # a group counts as the rarest class in it
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), sizes > wanted, kinds))
    sizes, kinds = sizes[order], kinds[order]

    # The groups of each class are spread from 0 to 1, by their rows. Those nearest to 0 are taken.
    totals = np.bincount(kinds, sizes)
    places = (np.cumsum(sizes) - sizes / 2 - (np.cumsum(totals) - totals)[kinds]) / totals[kinds]
    free = np.flatnonzero(kinds[:-1] == kinds[1:])
    free = free[np.argsort(places[free], kind="stable")]
    count = np.searchsorted(np.cumsum(sizes[free]) - sizes[free] / 2, wanted)
    return np.isin(groups, order[free[: max(2, count)]])


def copies(rows: Iterable[np.ndarray]) -> np.ndarray:
    """A code for each row, which its copies share. Where rows would often be equal by chance, none is a copy."""
    digests, sample, room = [], [], SAMPLE_VALUES
    for row in rows:
        digests.append(xxhash.xxh3_64_intdigest(row.tobytes()))
        if room > 0:
            sample.append(row.ravel())
            room -= row.size
    _, first, codes = np.unique(np.array(digests, np.uint64), return_index=True, return_inverse=True)
    is_table = len(first) < len(codes) and len({*map(len, sample)}) == 1 and len(sample[0]) <= MOST_COLUMNS
    if is_table and len(codes) * _chance_of_equal(np.array(sample)) > 0.1:
        return np.arange(len(codes))
    return np.argsort(np.argsort(first))[codes]  # by first row, so that a split does not depend on the digests


def _chance_of_equal(sample: np.ndarray) -> float:
    """For two rows, if the columns are independent. Those that say the same, as "M" and "F" do, count once."""
    chances: dict[bytes | int, float] = {}
    for column in sample.T:
        _, first, codes, counts = np.unique(column, return_index=True, return_inverse=True, return_counts=True)
        chances[first[codes].tobytes() if len(counts) == 2 else len(chances)] = ((counts / len(column)) ** 2).sum()
    return float(np.prod([*chances.values()]))
