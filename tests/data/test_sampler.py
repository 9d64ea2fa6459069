"""The order of rows is part of the snapshot format. If a pinned value here changes, old runs no longer resume."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from minidl.data.sampler import Sampler
from tests.data.helpers import in_memory, numbered, row_numbers


def window_rows(sampler, window):
    members = sampler.members(sampler.blocks(window))
    return members[sampler.order(window, len(members))]


def documented_window(rows, row_values, seed, number):
    """The order as docs/data.md states it, in plain Python."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    def rank(purpose, count):
        key = int.from_bytes(hashlib.sha256(repr((seed, purpose, count)).encode()).digest()[:4], "little")
        return lambda i: mix((mix(i ^ key) + key) % 2**32)

    windows = max(1, min(max(-(-rows * row_values // 2**25), -(-rows // 2**20)), rows // 64))
    epoch, within = divmod(number, windows)
    blocks = [sorted(range(s * windows, (s + 1) * windows), key=rank("blocks", epoch))[within] for s in range(64)]
    members = [r for b in blocks for r in range(b * rows // (64 * windows), (b + 1) * rows // (64 * windows))]
    return [members[i] for i in sorted(range(len(members)), key=rank("rows", number))]


@pytest.mark.parametrize(("rows", "values", "seed", "number"), [(10, 4, 0, 0), (777, 9, -5, 3), (9001, 50_000, 7, 31)])
def test_order_is_the_documented_one(rows, values, seed, number):
    expected = documented_window(rows, values, seed, number)
    assert window_rows(Sampler(rows, values, seed, True), number).tolist() == expected


def test_order_is_pinned():
    assert row_numbers(in_memory(*numbered(10), batch_size=4), 4).tolist() == [
        [7, 2, 5, 0],
        [9, 1, 4, 8],
        [6, 3, 2, 1],
        [4, 6, 7, 8],
    ]
    assert window_rows(Sampler(60_000, 785, 0, True), 3)[:5].tolist() == [58121, 53730, 15866, 48711, 53766]
    assert window_rows(Sampler(3 * 10**9, 2, np.int64(1), True), 5000)[:3].tolist() == [
        2908583519,
        2120997154,
        951970298,
    ]


@settings(max_examples=40)
@given(rows=st.integers(1, 3000), values=st.sampled_from([1, 10**5, 10**8]), shuffle=st.booleans())
def test_each_epoch_holds_each_row_once_and_any_position_is_found(rows, values, shuffle):
    sampler = Sampler(rows, values, 3, shuffle)
    per_epoch = sampler.windows_per_epoch
    windows = [window_rows(sampler, number) for number in range(2 * per_epoch)]
    for epoch in np.concatenate(windows).reshape(2, rows):
        assert (np.sort(epoch) if shuffle else epoch).tolist() == list(range(rows))
    start = 0
    for number, window in enumerate(windows):
        assert sampler.locate(start) == sampler.locate(start + len(window) - 1) == (number, start)
        start += len(window)


def test_all_orders_of_a_few_rows_are_about_equally_likely():
    sampler = Sampler(4, 1, 0, True)
    _, counts = np.unique([window_rows(sampler, epoch) for epoch in range(2400)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 49.7  # chi-squared with 23 degrees of freedom, at 0.1%


def test_a_terabyte_sorted_by_class_gives_mixed_batches():
    rows = 300_000_000
    classes = window_rows(Sampler(rows, 785, 0, True), 1234) * 10 // rows
    assert np.abs(np.bincount(classes) / len(classes) - 0.1).max() < 2 / 64  # only the strata at its two ends vary
    assert min(len(set(batch)) for batch in classes[: 300 * 128].reshape(300, 128)) == 10
