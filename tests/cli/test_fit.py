import runpy
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import minidl as md

N = 100
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "Id": range(N),
        "patient": [f"P{k // 5:03}" for k in range(N)],
        "age": RNG.normal(50, 9, N).round(1),
        "ward": RNG.choice(["Süd", "North, old", "East"], N),
        "paid": RNG.random(N) > 0.5,
        "visit": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 99, N), "D"),
        "year": 2024,
    }
)
TABLE["kind"] = np.where(TABLE.ward == "East", "ill", "well")
TABLE.loc[::9, "age"], TABLE.loc[[4, 50], "kind"] = np.nan, None
FIT = "fit t.csv m.h5 --label kind --group patient --epochs 3"


@pytest.fixture
def minidl(command):
    TABLE.to_csv("t.csv", index=False)
    return command


def weights(path):
    return np.concatenate([each.ravel() for each in md.load(path).parameters.values()])


def test_a_raw_table_trains_and_predicts(minidl):
    facts = minidl(f"{FIT} --json")
    assert (facts["scores"]["accuracy"]["value"], facts["groups"]) == (1, 4)
    assert facts["rows"] + facts["training_rows"] == N - 2
    net = md.load("m.h5")
    new = TABLE.iloc[:9, ::-1].drop(columns=["kind", "visit", "year"]).assign(Id=["007", "NA", *"abcdefg"])
    new.loc[:1, "ward"] = ["West", None]
    new.to_csv("new.csv", sep=";", decimal=",", index=False)
    minidl("predict m.h5 new.csv out.csv --keep Id --keep patient")
    out = pd.read_csv("out.csv", keep_default_na=False)
    assert out.iloc[:, :2].equals(new[["Id", "patient"]])
    words = [new.ward == word for word in ("East", "North, old", "Süd")]
    by_hand = np.column_stack([new.age, new.age.isna(), *words, new.paid]).astype(float)
    assert np.allclose(out[["prediction ill", "prediction well"]], net.predict(by_hand), atol=1e-6)
    assert np.allclose(net.predict(new), net.predict(by_hand))
    assert minidl("test m.h5 t.csv --json")["rows"] == N - 2


SAVED = {
    "t.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
    "merged.xlsx": lambda path: TABLE.set_index(["patient", "Id"]).to_excel(path, startrow=1, startcol=1),
    "t.parquet": lambda path: TABLE.set_index("patient").to_parquet(path),
    "german.csv": lambda path: TABLE.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-8-sig"),
    "typed.txt": lambda path: TABLE.assign(
        ward=[each.upper() if k % 7 == 6 else f" {each}" for k, each in enumerate(TABLE.ward)],
        kind=TABLE.kind.mask(TABLE.Id % 11 == 0, TABLE.kind.str.title()),
        paid=TABLE.paid.astype(str).str.upper(),
        age=TABLE.age.astype(object).fillna("-"),
    ).to_csv(path, sep="\t", index=False),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(minidl, name):
    pytest.importorskip({".xlsx": "openpyxl", ".parquet": "pyarrow"}.get(Path(name).suffix, "pandas"))
    SAVED[name](name)
    minidl(FIT)
    minidl(FIT.replace("t.csv m.h5", f"{name} other.h5"))
    assert np.array_equal(weights("m.h5"), weights("other.h5"))
    minidl("predict m.h5 t.csv clean.npy")
    minidl(f"predict m.h5 {name} other.npy")
    assert np.array_equal(np.load("clean.npy"), np.load("other.npy"))


def test_words_in_another_encoding_are_not_taken_for_new_ones(minidl):
    minidl(FIT)
    TABLE.to_csv("old.csv", encoding="cp1252")
    assert "--encoding cp1252" in minidl("predict m.h5 old.csv out.npy", 1)
    TABLE.assign(ward="East", Größe="Müller").to_csv("names.csv", encoding="cp1252")
    assert "'Müller'" in minidl("predict m.h5 names.csv out.csv --keep last", 1)
    assert "--encoding" in minidl("fit names.csv other.h5 --label Größe", 1)
    minidl("predict m.h5 old.csv out.npy --encoding cp1252")
    assert np.allclose(np.load("out.npy"), md.load("m.h5").predict(TABLE))


@pytest.mark.parametrize("columns", [["kind", "ward", "age"], ["kind", "ward", "paid"]])
def test_a_table_without_a_header_predicts_with_or_without_its_labels(minidl, columns):
    for name, chosen in (("t.data", columns), ("new.data", columns[1:])):
        TABLE.dropna()[chosen].to_csv(name, header=False, index=False)
    minidl("fit t.data m.h5 --label first --epochs 3")
    for name in ("t", "new"):
        minidl(f"predict m.h5 {name}.data {name}-out.csv")
        assert pd.read_csv(f"{name}-out.csv")["class"].tolist() == TABLE.dropna().kind.tolist()


def test_held_out_rows_leave_no_trace_in_the_model(minidl):
    table = TABLE.dropna(subset="kind").reset_index(drop=True)
    table.to_csv("t.csv", index=False)
    held = md.hold_out("t.csv", label="kind", group="patient").test
    assert not {*table.patient[held]} & {*table.patient.drop(held)}
    before = minidl(f"{FIT} --json")
    table.loc[held, ["age", "ward", "year"]] = 1e3, "Elsewhere", 1999
    table.to_csv("t.csv", index=False)
    after = minidl(f"{FIT.replace('m.h5', 'other.h5')} --json")
    assert np.array_equal(weights("m.h5"), weights("other.h5"))
    assert after["scores"]["AUC"]["value"] < before["scores"]["AUC"]["value"]


@pytest.mark.parametrize("group", [None, "site"])
def test_no_copy_of_a_training_row_is_scored(minidl, group):
    x = np.tile(RNG.normal(size=(60, 4)), (2, 1))[:100]
    np.savez("x.npz", X=x, y=x[:, 0] > 0, site=np.arange(N) // 4)
    split = md.hold_out("x.npz", group=group)
    assert len(split.test) > 4
    assert not {*x[split.test, 0]} & {*x[split.train, 0]}


def test_an_id_that_repeats_is_the_group_unless_told_otherwise(minidl):
    assert minidl("fit t.csv m.h5 --label kind --epochs 1 --json")["groups"] == 4
    assert minidl("fit t.csv other.h5 --label kind --epochs 1 --drop patient --json")["groups"] is None


def test_a_patient_goes_before_other_ids_that_repeat(minidl):
    TABLE.assign(Id=TABLE.Id % 30).to_csv("t.csv", index=False)
    split, labelled = md.hold_out("t.csv", label="kind"), TABLE.patient[TABLE.kind.notna()].to_numpy()
    assert len(split.test) and not {*labelled[split.train]} & {*labelled[split.test]}
    TABLE.assign(patient=TABLE.patient.mask(TABLE.patient.duplicated())).to_csv("t.csv", index=False)
    assert "line 3, column 'patient'" in minidl("fit t.csv m.h5 --label kind", 1)


@pytest.mark.parametrize(("source", "group"), [("in", None), ("in.h5", None), ("in.h5", r"-(\d+)"), ("in.npz", None)])
def test_patients_in_paths_and_datasets_are_not_split(minidl, source, group):
    images, patients = RNG.integers(0, 256, (36, 4, 4), np.uint8), np.arange(36) // 3
    for k, image in enumerate(images):
        Path(f"in/{k // 18}").mkdir(parents=True, exist_ok=True)
        pytest.importorskip("PIL.Image").fromarray(image).save(f"in/{k // 18}/sub-{patients[k]:02}_{k:02}.png")
    md.pack("in", "in.h5")
    np.savez("in.npz", x=images, y=patients // 6, Subject=patients)
    split = md.hold_out(source, group=group)
    assert len(split.test) and not {*patients[split.train]} & {*patients[split.test]}


def test_labels_in_a_second_table_must_be_in_the_same_order(minidl):
    TABLE[["Id", "age"]].to_csv("x.csv", index=False)
    labels = TABLE[["Id", "ward"]]
    labels.to_csv("y.csv", index=False)
    minidl("fit x.csv y.csv m.h5 --label ward --epochs 1")
    labels[::-1].to_csv("y.csv", index=False)
    assert "y.csv has '99' where x.csv has '0'" in minidl("fit x.csv y.csv other.h5 --label ward", 1)


def test_a_folder_of_fractions_is_a_regression(minidl):
    for name in ("noisy", "clean"):
        Path(name).mkdir()
        for k in range(3):
            pytest.importorskip("tifffile").imwrite(f"{name}/{k}.tif", RNG.random((8, 8), np.float32))
    assert md.hold_out(["noisy", "clean"]).task.target == "values"


def test_too_few_rows_get_a_model_and_no_score(minidl):
    TABLE[:15].to_csv("t.csv")
    assert "too few" in minidl(FIT)
    assert minidl(f"{FIT} --json")["scores"] == {}
    assert len(md.load("m.h5").predict(TABLE)) == N


def test_the_scores_are_scikit_learns(minidl):
    metrics = pytest.importorskip("sklearn.metrics")
    x = RNG.normal(size=(N, 3))
    noisy = x[:, :2] + RNG.normal(size=(N, 2))
    for name, y in {"class": noisy[:, 0] > 0.4, "value": 1e5 + 1e3 * noisy[:, 0], "labels": noisy > 0}.items():
        np.save("x.npy", x)
        np.save("y.npy", y)
        scores = minidl(f"fit x.npy y.npy {name}.h5 --epochs 2 --json")["scores"]
        split = md.hold_out(["x.npy", "y.npy"])
        true, found = y[split.test], md.load(f"{name}.h5").predict(x[split.test])
        if name == "class":
            expected = {"accuracy": metrics.accuracy_score(true, found.argmax(1))}
            expected["balanced accuracy"] = metrics.balanced_accuracy_score(true, found.argmax(1))
            expected["AUC"] = metrics.roc_auc_score(true, found[:, 1])
            assert scores["accuracy"]["baseline"] == pytest.approx(1 - true.mean())
        elif name == "value":
            expected = {"RMSE": metrics.root_mean_squared_error(true, found), "R²": metrics.r2_score(true, found)}
            assert scores["mean absolute error"]["baseline"] == pytest.approx(abs(true - y[split.train].mean()).mean())
        else:
            expected = {"F1": metrics.f1_score(true, found > 0.5, average="macro")}
        assert {key: scores[key]["value"] for key in expected} == pytest.approx(expected, rel=1e-4)
        assert all(each["low"] <= each["value"] <= each["high"] for each in scores.values())


def test_it_resumes_exactly(minidl, monkeypatch):
    minidl(FIT.replace("m.h5", "whole.h5"))
    solve = md.Solver.solve

    def stopped(solver, epochs):
        solve(solver, 4)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(md.Solver, "solve", stopped)
        with pytest.raises(AssertionError, match="Training"):
            minidl(FIT)
    assert not Path("m.h5").exists()
    minidl(FIT)
    assert np.array_equal(weights("m.h5"), weights("whole.h5"))
    assert Path("m.run/iter_000004.h5").exists()
    minidl(FIT)


def test_nothing_is_replaced_without_force(minidl):
    minidl(FIT)
    for name in ("mine.h5", "mine.py", "m.run/notes.txt"):
        Path(name).write_text("mine")
    Path("mine.run").mkdir()
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "--force" in minidl(FIT.replace("m.h5", "mine.h5"), 1)
    assert "--force" in minidl(f"{FIT} --script mine.py", 1)
    assert "--force" in minidl(f"{FIT} --seed 1", 1)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    minidl(f"{FIT} --seed 1 --force")
    assert Path("m.h5").read_bytes() != before[Path("m.h5")]
    assert Path("m.run/notes.txt").exists()
    minidl("pack t.csv rows.h5 --label kind --drop ward --drop paid --drop visit --drop patient --on-bad-row skip")
    Path("list.txt").write_text("rows.h5")
    for source in ("rows.h5", "list.txt"):
        assert "is read from that file" in minidl(f"fit {source} rows.h5 --force", 1)


def test_the_script_does_the_same(minidl, capsys):
    name = 'it\'s """ {x} \\n #'
    TABLE.rename(columns={"kind": name}).to_csv("it's.csv", index=False)
    printed = minidl(["fit", "it's.csv", "m.h5", "--label", name, "--epochs", "2", "--seed", "3", "--script", "s.py"])
    Path("m.h5").rename("first.h5")
    Path("m.run").rename("first.run")
    runpy.run_path("s.py")
    assert printed == f"{capsys.readouterr().out}Wrote m.h5 and s.py.\n"
    assert np.array_equal(weights("m.h5"), weights("first.h5"))


def test_a_signal_is_its_times_in_order_and_may_be_longer_later(minidl):
    x = RNG.normal(size=(40, 30)).round(2)
    table = pd.DataFrame(x, columns=[f"t{k}" for k in range(30)]).assign(age=40.5, kind=[*"ab"] * 20)
    short = table.drop(columns=[f"t{k}" for k in range(20, 30)]).sort_index(axis=1)
    short.loc[::2, [f"t{k}" for k in range(15, 20)]] = np.nan
    short.to_csv("short.csv", index=False)
    table.iloc[:, ::-1].to_csv("long.csv", index=False)
    minidl("fit short.csv m.h5 --signal --label kind --model fcn --epochs 0.1")
    for name, rows in (("long", x), ("short", [row[: 20 if k % 2 else 15] for k, row in enumerate(x)])):
        minidl(f"predict m.h5 {name}.csv {name}.npy")
        assert np.allclose(np.load(f"{name}.npy"), md.load("m.h5").predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.zeros((5,)), 1.5, ((5,), 0, "values", False)),
        (np.zeros((3, 50)), 1, ((3, 50), 1, "classes", False)),
        (np.zeros((50, 3)), 1, ((3, 50), 1, "classes", False)),
        (np.zeros((16, 20), np.uint8), 1, ((16, 20), 2, "classes", False)),
        (np.zeros((16, 16, 3), np.uint8), 1, ((3, 16, 16), 2, "classes", False)),
        (np.zeros((1, 8, 9)), np.ones((8, 9), int), ((1, 8, 9), 2, "classes", True)),
    ],
)
def test_the_task_follows_from_the_arrays(minidl, x, y, expected):
    with h5py.File("x.h5", "w") as file:
        file["images"], file["labels"] = [x + k for k in range(30)], [y * (k % 3) for k in range(30)]
    task = md.hold_out("x.h5").task
    assert (task.shape, task.rank, task.target, task.masks) == expected


def test_arrays_are_read_directly(minidl):
    x = RNG.normal(size=(40, 3))
    np.savez("rows.npz", X=x, y=x[:, 0] > 0, name=np.arange(40))
    np.save("x.npy", x)
    np.save("y.npy", x[:, 0] > 0)
    minidl("fit rows.npz m.h5 --epochs 1")
    minidl("predict m.h5 rows.npz out.csv --keep name")
    minidl("predict m.h5 x.npy out.npy")
    assert np.allclose(np.load("out.npy"), md.load("m.h5").predict(x))
    assert np.allclose(pd.read_csv("out.csv").iloc[:, [0, 2, 3]], np.c_[range(40), np.load("out.npy")])
    assert minidl("test m.h5 rows.npz --json")["scores"] == minidl("test m.h5 x.npy --labels y.npy --json")["scores"]


@pytest.mark.slow
def test_folders_with_masks_and_groups_in_their_names(minidl):
    images = pytest.importorskip("imageio.v3")
    for name in ("images", "masks"):
        Path(name).mkdir()
    for k in range(12):
        mask = np.kron(RNG.random((4, 4)) > 0.6, np.ones((4, 4), np.uint8))
        images.imwrite(f"masks/p{k // 2}_{k}.png", 255 * mask)
        images.imwrite(f"images/p{k // 2}_{k}.png", 100 * mask + RNG.integers(0, 99, mask.shape, np.uint8))
    facts = minidl(r"fit images masks m.h5 --group p\d --epochs 10 --backend cpu --json")
    assert (facts["groups"], facts["rows"], facts["classes"]) == (2, 4, [0, 255])
    split = md.hold_out(["images", "masks"], group=r"p\d")
    dice = md.load("m.h5", "cpu").evaluate(split.data(rows=split.test))["dice"]
    assert facts["scores"]["Dice"]["value"] == pytest.approx(dice)
    whole, tiled = (minidl(f"test m.h5 images --labels masks --backend cpu --json {tile}") for tile in ("", "--tile 8"))
    assert whole["scores"]["loss"] != tiled["scores"]["loss"]
    minidl("predict m.h5 images found --backend cpu --tile 8,8 --overlap 0.25")
    assert len([*Path("found").iterdir()]) == 12


@pytest.mark.parametrize("group", ["--group patient", ""])
def test_train_holds_out_groups_and_stops_when_the_loss_stalls(minidl, group):
    minidl(FIT)
    train = "train m.h5 --data t.csv --method sgd --lr 0 --epochs 50 --snapshots run --batch-size 40"
    assert "--holdout" in minidl(f"{train} --patience 2", 1)
    facts = minidl(f"{train} --holdout 0.3 {group} --patience 2 --json")
    held = md.hold_out("t.csv", label="kind", group="patient", share=0.3).test
    assert facts["iteration"] < 10
    assert facts["test"]["rows"] == len(held)
    rows = TABLE[TABLE.kind.notna()].iloc[held]
    right = md.load("m.h5").predict(rows)[np.arange(len(rows)), (rows.kind == "well").astype(int)]
    assert facts["test"]["scores"]["loss"] == pytest.approx(-np.log(right).mean(), rel=1e-4)
    assert Path("run/best.h5").exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table.assign(kind="ill"), "", "nothing to learn"),
        (lambda table: table.assign(kind=None), "", "No row of t.csv has a label"),
        (lambda table: table.assign(kind=table.patient + table.Id.astype(str)), "", "no classes"),
        (lambda table: table.assign(patient=[None, *table.patient[1:]]), "", "line 2, column 'patient'.*no group"),
        (lambda table: table.assign(age=[*table.age[:-1], "<18"]), "", "line 101, column 'age' holds '<18'"),
        (lambda table: table.assign(Id=[*table.Id[:-1], "Total"]), "", "line 101 holds 'Total'"),
        (lambda table: table[["Id", "patient", "year", "kind"]], "", "No column of t.csv is left"),
        (lambda table: table, "--regression", "are words"),
        (lambda table: table, "--model UNet", "UNet needs"),
        (lambda table: table, "--holdout 20", "below 1"),
    ],
)
def test_what_cannot_be_learnt_is_named_and_nothing_is_written(minidl, change, options, message):
    change(TABLE).to_csv("t.csv", index=False)
    with pytest.raises(AssertionError, match=message):
        minidl(f"{FIT} {options}")
    assert [each.name for each in Path().iterdir()] == ["t.csv"]
