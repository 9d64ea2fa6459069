"""int32 at its extremes, against Python's own integers."""

import itertools

import numpy as np

from minidl.graph import ROWS, Blob, Step, ops, primitives as p

LEAST, MOST = -(2**31), 2**31 - 1


def check_integers(run):
    """`run(step, feeds)` gives the outputs of one step on one row."""
    pairs = list(itertools.product([LEAST, -7, -1, 0, 2, 2**24 + 1, MOST], repeat=2))
    floats = {np.nan: LEAST, np.inf: LEAST, 2.0**31: LEAST, -3e9: LEAST, -2.7: -2, 2.0**30: 2**30}
    a, b = (Blob(p.Feed((ROWS, len(pairs)), name, dtype="int32")) for name in "ab")
    cases = {
        "add": (a + b, [x + y for x, y in pairs]),
        "subtract": (a - b, [x - y for x, y in pairs]),
        "multiply": (a * b, [x * y for x, y in pairs]),
        "divide": (a // b, [x // y if y else 0 for x, y in pairs]),
        "abs": (abs(a), [abs(x) for x, _ in pairs]),
        "least": (ops.where(a < b, a, b), [min(each) for each in pairs]),
        "sum": (ops.sum(ops.relu(a), 1, keepdims=True), [sum(max(x, 0) for x, _ in pairs)]),
        "max": (ops.max(a[:, :14], 1, keepdims=True), [-7]),
        "pad": (ops.crop(a, (0, len(pairs) - 1), (ROWS, 2)), [MOST, 0]),
        "gather": (ops.gather(a, b, 1), [pairs[y][0] if 0 <= y < len(pairs) else 0 for _, y in pairs]),
        "to_int": (ops.to_int(Blob(p.Feed((ROWS, len(floats)), "x"))), list(floats.values())),
    }
    feeds = dict(zip("ab", np.int32(pairs).T[:, None, None].copy(), strict=True)) | {"x": np.float32([[list(floats)]])}
    found = run(Step({name: blob for name, (blob, _) in cases.items()}), feeds)
    for name, (_, expected) in cases.items():
        wrapped = np.int32([[[(each - LEAST) % 2**32 + LEAST for each in expected]]])
        np.testing.assert_array_equal(found[name], wrapped, err_msg=name, strict=True)
