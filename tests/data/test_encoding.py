import numpy as np
import pandas as pd
import pytest

import minidl as md
from minidl.data.tables import splitting
from minidl.data.tables.encoding import encode
from minidl.data.tables.features import choose_inputs

N = 60
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"age": RNG.normal(50, 9, N), "ward": RNG.choice(['A "1"', "b == c", "Ünit"], N)})


@pytest.mark.parametrize(
    ("name", "cells", "inputs"),
    [
        ("x", ["red", "Red ", "RED", "blue"], ['x == "blue"', 'x == "red"']),
        ("x", ["AA", "Aa", "aa"], ['x == "AA"', 'x == "Aa"', 'x == "aa"']),
        ("x", ["1", "2", "3a", "2.0"], ['x == "1"', 'x == "2"', 'x == "3a"']),
        ("x", ["yes", None], ['x == "yes"']),
        ("x", [True, False], ["x"]),
        ("x", ["WAHR", "FALSCH"], ["x"]),
        ("x", [1.5, 2.5, None], ["x", "isna(x)"]),
        ("x", ["1.5", "2.5", "-"], ["x", "isna(x)"]),
        ("x", [1, None], ["isna(x)"]),
        ("x", ["5%", "7.5%"], ["x"]),
        ("x", [3.0], []),
        ("x", ["same"], []),
        ("x", [None], []),
        ("x", range(1001, 1001 + N), []),
        ("Year", range(1960, 1960 + N), ["Year"]),
        ("x", [f"Name {k}" for k in range(N)], []),
        ("x", ["2024-01-02", "2024-03-04 10:00"], []),
        ("x", ["1/2/24", "13.04.2024", "5 Mar 2024"], []),
        ("x", pd.to_datetime(["2024-01-02", "2024-03-04"]), []),
        ("PassengerId", RNG.permutation(N), []),
        ("Fall-Nr.", RNG.permutation(N), []),
        ("Order No", RNG.permutation(N), []),
        ("Exhaled NO", RNG.permutation(N), ["Exhaled NO"]),
        ("Pat.-Nr.", [4, 5, 6], []),
        ("Sample", RNG.permutation(N // 2), []),
        ("Visit date", [45292, 45301.5], []),
        ("Geburtsdatum", [19500131, 19621224], []),
        ("days to date", [3, 14], ["days to date"]),
        ("patient", [4, 5, 6], []),
        ("site_id", [4, 5], ['site_id == "4"', 'site_id == "5"']),
        ("lipid", RNG.permutation(N), ["lipid"]),
    ],
)
def test_what_a_column_becomes(name, cells, inputs):
    frame = FRAME[["age"]].assign(**{name: (list(cells) * N)[:N]})
    names, notes = choose_inputs(frame)
    assert names == ("age", *inputs)
    assert bool(notes) == (not inputs)


@pytest.mark.parametrize("cells", [[*FRAME.age[:-1], "<0.5"], [f"{each:.2f} kg" for each in FRAME.age]])
def test_words_among_measurements_are_refused(cells):
    with pytest.raises(md.DataError, match=r"row \d+, column 'x' holds '.*', which is not a number"):
        choose_inputs(FRAME.assign(x=cells))


def test_a_saved_net_takes_the_raw_frame(tmp_path):
    x = encode(FRAME, choose_inputs(FRAME)[0])
    expected = pd.get_dummies(FRAME, dtype=float).to_numpy()
    assert np.array_equal(x, expected)
    layers = [
        md.MemoryData(data=[x], tops=["data"], batch_size=4),
        md.InnerProduct(output_dim=4, weight_init=np.eye(4)),
    ]
    md.Net(layers, "reference").save(tmp_path / "model.h5")
    net, new = md.load(tmp_path / "model.h5", "reference"), FRAME[["ward", "age"]].assign(remark="x")
    new.loc[:1, "ward"], expected[:2, 1:] = ["unseen", None], 0
    assert np.allclose(net.predict(new), expected)
    with pytest.raises(md.DataError, match="lacks the column 'ward'"):
        net.predict(new.drop(columns="ward"))


def test_days_are_read_only_from_dates_that_are_plain():
    days = encode(pd.DataFrame({"at": ["1970-01-03", None, "1970-01-02 12:00"]}), ["days(at)"])
    np.testing.assert_array_equal(days["days(at)"], [2, np.nan, 1.5])
    with pytest.raises(md.DataError, match="row 1, column 'at' holds '01/02/2024'"):
        encode(pd.DataFrame({"at": ["1970-01-03", "01/02/2024"]}), ["days(at)"])


def test_each_class_gives_its_share():
    classes = np.repeat([0, 1, 2, 3], [500, 100, 10, 1])
    masks = [splitting.held_out(0.2, len(classes), classes, seed=seed) for seed in (0, 1)]
    assert np.bincount(classes[masks[0]], minlength=4).tolist() == [100, 20, 2, 0]
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize("seed", range(5))
def test_a_group_is_never_split(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(31), [200, *rng.integers(1, 30, 30)]))
    classes = (groups > 27).astype(int)
    mask = splitting.held_out(0.2, len(groups), classes, groups, seed)
    assert not {*groups[mask]} & {*groups[~mask]}
    assert abs(mask.mean() - 0.2) < 0.04
    assert {*classes[~mask]} == {0, 1}


def test_rows_are_copies_unless_chance_makes_them_equal():
    rows = RNG.normal(size=(50, 3))
    assert splitting.copies(np.vstack([rows, rows[:5]])).tolist() == [*range(50), *range(5)]
    assert splitting.copies(RNG.integers(0, 2, (200, 4))).tolist() == [*range(200)]
