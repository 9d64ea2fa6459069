import csv
import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import minidl as md
from minidl.files import table

CLEAN = "length,width,kind\n5.1,-0.25,setosa\n4.9,1234.5,café\n6,2e-3,setosa\n"
DATA = np.float32([[5.1, -0.25], [4.9, 1234.5], [6, 0.002]])
LABELS = ["setosa", "café", "setosa"]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, ROWS = CLEAN.split("\n", 1)


def packed(folder, content, **options):
    (folder / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    notes = md.pack(folder / "in.csv", folder / "out.h5", force=True, **options)
    with h5py.File(folder / "out.h5") as file:
        label = file.get("label")
        label = None if label is None else (label.asstr() if label.dtype == object else label)[()].tolist()
        return file["data"][()], label, " ".join(notes)


SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a delimiter beyond ASCII": "sep=§\n" + CLEAN.replace(",", "§"),
    "all quoted, with spaces": "\n".join('"' + line.replace(",", '", "') + '"' for line in CLEAN.splitlines()),
    "named like Parquet's mark": CLEAN.replace("length", "PAR1"),
    "an ID of text": "".join(f"{'p' * k or 'Patient ID'},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": "\n".join('"' + line.replace(";", '","') + '"' for line in GERMAN.splitlines()),
    "pipes": CLEAN.replace(",", "|"),
    "aligned by spaces": " " + CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Flowers, measured in 2024\n\n" + CLEAN,
    "padded title": "Flowers;;\nExported;2024;\n;;\n" + GERMAN,
    "title, no header": "Flowers\n" + ROWS,
    "no header": ROWS,
    "comment as header": "# made by a script\n# " + CLEAN,
    "units": f"{HEADER}\ncm,mm,\n{ROWS}",
    "group names": "size,,\n" + CLEAN,
    "blank rows": CLEAN.replace("café\n", "café\n\n,,\n  \n") + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "index column": "".join(f"{k - 1 if k else ''},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    "typographic minus": CLEAN.replace("-0", "−0"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "windows header": CLEAN.encode().replace(b"length", b"L\xe4nge"),
    "numbered header": "400,410,class\n" + ROWS,
    "title and numbered header": "Spectra\n400,410,class\n" + ROWS,
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, name):
    data, label, _ = packed(tmp_path, SAME[name])
    assert np.array_equal(data, DATA)
    assert label == LABELS


@pytest.mark.parametrize(
    ("content", "message", "options", "data", "label"),
    [
        ("a;label\n1.234;0\n12;1\n", r"line 2, column 'a'.*--decimal", {"decimal": ","}, [[1234], [12]], [0, 1]),
        ("a\tlabel\n1,234\t0\n12\t1\n", "--decimal", {"decimal": "."}, [[1234], [12]], [0, 1]),
        ("a\tlabel\n1.234\t0\n512\t1\n", "--decimal", {"decimal": ","}, [[1234], [512]], [0, 1]),
        ("a,b,c\n1,2,3\n4,5,6\n", "--label", {"label": "B"}, [[1, 3], [4, 6]], [2, 5]),
        ("x,y,z\n1,2,3\n4,5,6\n", "--no-label", {"label": ()}, [[1, 2, 3], [4, 5, 6]], None),
        ("1,2,3.5\n4,5,6\n", "--label", {"label": [1, "last"]}, [[2], [5]], [[1, 3.5], [4, 6]]),
        ("0,1,2\n7,3,1\n", "--header or --no-header", {"header": True, "label": "last"}, [[7, 3]], [1]),
        ("0,1,2\n7,3,1\n", "--no-header", {"header": False, "label": 3}, [[0, 1], [7, 3]], [2, 1]),
        (",0,1\n0,7,3\n1,2,9\n", "--header", {"header": True, "label": "last"}, [[7], [2]], [3, 9]),
        ("900,890,880\n1,2,7\n", "--header", {"header": True, "label": "880"}, [[1, 2]], [7]),
        ("a;b;label\n0.5;1,234;1\n", "--decimal", {"decimal": "."}, [[0.5, 1234]], [1]),
        ("v\n1,5\n2,25\n", "decimal commas", {"delimiter": ";"}, [[1.5], [2.25]], None),
        ("Run 7\n1,5\n2,25\n", "--skip 1", {"skip": 1, "label": 1}, [[5], [25]], [1, 2]),
        ("a,label\n1,café\n".encode("cp1252"), "cp1252.*'café'", {"encoding": "cp1252"}, [[1]], ["café"]),
        ("a,label\n1,да\n".encode("cp1251"), "--encoding", {"encoding": "cp1251"}, [[1]], ["да"]),
        ("a,label\n1,0\n".encode("utf-16-le"), "utf-16-le", {"encoding": "utf-16-le"}, [[1]], [0]),
        (
            "a,label\n1,1\n2,2\n3,2b\n",
            "line 4.*--text-labels",
            {"text_labels": True},
            [[1], [2], [3]],
            ["1", "2", "2b"],
        ),
        ("a,label\n1,EU\n2,NA\n", "--text-labels", {"text_labels": True}, [[1], [2]], ["EU", "NA"]),
        ("a,label\n1,x\n2,\n", "line 3.*missing", {"on_bad_row": "skip"}, [[1]], ["x"]),
        ("a,b,label\nn/a,,x\n1,2,y\n", "line 2, column 'a'", {"on_bad_row": "skip"}, [[1, 2]], ["y"]),
        ("a,label\n#DIV/0!,0\n1e39,1\n3,1\n", "line 2", {"on_bad_row": "keep"}, [[np.nan], [np.nan], [3]], [0, 1, 1]),
        ("day,a,label\n2024-01-02,1,0\n", "not a number.*--drop 1", {"drop": "day"}, [[1]], [0]),
        ("part,a,label\n1_2,1,0\n", "not a number", {"drop": 1}, [[1]], [0]),
    ],
)
def test_what_is_unclear_is_named_and_the_offered_option_settles_it(tmp_path, content, message, options, data, label):
    with pytest.raises(md.DataError, match=message):
        packed(tmp_path, content)
    assert [each.name for each in tmp_path.iterdir()] == ["in.csv"]
    found = packed(tmp_path, content, **options)
    np.testing.assert_array_equal(found[0], data)
    assert found[1] == label


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        (CLEAN + "1,2\n", "line 5 has 2 cells"),
        (CLEAN + "1,2,x,y\n", "line 5 has 4 cells"),
        (f"{HEADER}\n,,rose\n{ROWS}", "line 2.*missing"),
        (f"{HEADER}\n-,-,rose\n{ROWS}", "line 2.*not a number"),
        ("<0.1,<0.1,setosa\n" + ROWS, "line 1.*not a number"),
        (CLEAN + CLEAN, "line 5, column 'length' holds 'length'"),
        (GERMAN + "1.5;2;x\n", "line 5.*decimal mark is ','"),
        (CLEAN + "5%,2,x\n", "not a number"),
        (CLEAN + '1,2,"x\n3,4,y\n', "Close the quote"),
        ("Id,a,label\n1,5,0\n2,6,1\nTotal,11,1\n", "line 4, column 'Id' holds 'Total'"),
        (CLEAN + "TRUE,2,x\n", "line 5.*not a number"),
        ("a,label\nTRUE,0\nFALSE,1\n", "not a number"),
        (CLEAN + "1\x002,2,x\n", "line 5 has a zero byte"),
        (CLEAN + '1,2,"x\n3,4,y"\n', "line 5.*Close the quote"),
        ("a,,label\n" + "1,,0\n" * 250 + "1,2,0\n", "line 252, column 2 holds '2'.*--drop 2"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_a_broken_table_is_refused(tmp_path, content, message):
    with pytest.raises(md.DataError, match=message):
        packed(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN + "1,2,Setosa\n", "'setosa' and 'Setosa' look alike"),
        (CLEAN + "1,2,café\n17,9,Total\n", "Only line 6 has the label 'Total'"),
        ("index,a,label\n1,5,0\n", "--drop 1"),
        (SAME["units"], "rows: 2"),
    ],
)
def test_what_may_be_a_mistake_is_noted(tmp_path, content, note):
    assert note in packed(tmp_path, content)[2]


def test_later_blocks_can_settle_the_mark_and_the_type_of_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_CELLS", 16)
    start = "a;label\n" + "7;1\n" * 300
    data, label, _ = packed(tmp_path, start + "1,5;2,5\n")
    assert (data[-1, 0], label[-2:]) == (1.5, [1, 2.5])
    with pytest.raises(md.DataError, match="line 302"):
        packed(tmp_path, start + "1,500;2\n")


def test_lines_are_counted_through_cells_of_several_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_CELLS", 6)
    rows = "a,remark,label\n" + '1,"one, two,\n\nthree ""4""",0\n2,5" disk,1\n' * 3
    assert packed(tmp_path, rows, drop="remark")[0].ravel().tolist() == [1, 2] * 3
    with pytest.raises(md.DataError, match="line 14, column 'a' holds 'x'"):
        packed(tmp_path, rows + "x,,1\n", drop="remark")


def names_in(folder, dataset="data"):
    with h5py.File(folder / "out.h5") as file:
        return list(file[dataset].attrs.get("columns", ()))


def test_the_columns_are_named_as_pandas_names_them(tmp_path):
    content = "é,a,,a,y,z\n1,2,3,4,5,6\n"
    packed(tmp_path, content, label=["y", "z"], header=True)
    assert names_in(tmp_path) + names_in(tmp_path, "label") == list(pd.read_csv(io.StringIO(content)))
    packed(tmp_path, ROWS)
    assert names_in(tmp_path) == []
    wide = [f"gene{k}" for k in range(5000)]
    packed(tmp_path, ",".join(wide) + "\n" + ",".join(["1"] * 5000), label=())
    assert names_in(tmp_path) == wide


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2**53, 2**53 + 1, -1], [2**53, 2**53 + 1, -1]),
        ([2**64 - 1, 2**64 - 2], [2**64 - 1, 2**64 - 2]),
        ([10**30, 10**30 + 1], [str(10**30), str(10**30 + 1)]),
        ([2**60 + k for k in range(40)], [2**60 + k for k in range(40)]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["1.1"] * 300 + ["1.10"], ["1.1"] * 300 + ["1.10"]),
        (["7", "007"], ["7", "007"]),
        (["1E2", "10E1"], ["1E2", "10E1"]),
        (["0.1", "0.10000000000000000001"], ["0.1", "0.10000000000000000001"]),
        (["0.123456788", "0.123456789", "5"], [0.123456788, 0.123456789, 5]),
        (["1", "1.0", "+1", "1e0", "2"], [1, 1, 1, 1, 2]),
        (["0.5", ".5", "5e-1"], [0.5] * 3),
        ([k + 0.5 for k in range(30)] + ["0.50"], [k + 0.5 for k in range(30)] + [0.5]),  # a quantity
        (["1700000001.5", "1700000002.5"], [1700000001.5, 1700000002.5]),
    ],
)
def test_labels_that_differ_stay_different_and_no_others(tmp_path, monkeypatch, cells, expected):
    monkeypatch.setattr(table, "BLOCK_CELLS", 64)
    assert packed(tmp_path, "a,label\n" + "".join(f"1,{cell}\n" for cell in cells))[1] == expected


def test_labels_kept_as_text_can_be_made_numbers(tmp_path):
    assert "--no-text-labels" in packed(tmp_path, "a,label\n1,1.5\n1,1.50\n")[2]
    assert packed(tmp_path, "a,label\n1,1.5\n1,1.50\n", text_labels=False)[1] == [1.5, 1.5]


@pytest.mark.parametrize("absent", ["", "nan", "NaN", "<NA>", "NA"])
def test_a_missing_label_is_no_class(tmp_path, absent):
    content = f"a,label\n1,x\n2,{absent}\n3,y\n"
    with pytest.raises(md.DataError, match=r"line 3.*label is missing"):
        packed(tmp_path, content)
    assert packed(tmp_path, content, on_bad_row="skip")[1] == ["x", "y"]
    assert packed(tmp_path, content, on_bad_row="keep")[1] == ["x", "", "y"]


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (1_700_000_000 + np.arange(300) % 60, "f8"),
        (1_700_000_001 + np.arange(300) * 10**5, "f8"),
        (np.round(48.123456 + np.arange(300) // 299 * 1e-6, 6), "f8"),  # constant until the last block
        (np.round(np.linspace(273.15, 300, 300), 4), "f4"),
        (np.full(300, 0.1), "f4"),
    ],
)
def test_a_large_offset_costs_no_precision(tmp_path, monkeypatch, column, dtype):
    monkeypatch.setattr(table, "BLOCK_CELLS", 64)
    data = packed(tmp_path, "t,label\n" + "".join(f"{value},0\n" for value in column))[0]
    assert data.dtype == dtype
    assert np.array_equal(data.ravel(), column.astype(dtype))


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        *((name, range(300), True) for name in ("Id", "id", "PassengerId", "patient_id", "Sample ID", "userID")),
        *((name, range(300), False) for name in ("lipid", "GRID", "id_count", "Acid")),
        ("id", range(2**60, 2**60 + 300), True),
        ("id", [*range(299), ""], True),
        ("store_id", [*range(299), 0], False),
        ("id", [*range(299), 0.5], False),
        ("id", [k % 5 for k in range(300)], False),
    ],
)
def test_an_id_is_left_out_unless_it_is_kept(tmp_path, monkeypatch, name, cells, is_id):
    monkeypatch.setattr(table, "BLOCK_CELLS", 64)
    content = f"a,{name},label\n" + "".join(f"7,{cell},0\n" for cell in cells)
    data, _, notes = packed(tmp_path, content)
    assert data.tolist() == [[7] if is_id else [7, cell] for cell in cells]
    assert ("--keep 2" in notes, names_in(tmp_path)) == (is_id, ["a"] if is_id else ["a", name])
    assert packed(tmp_path, content, keep=name, on_bad_row="keep")[0][:3, 1].tolist() == np.float64(cells[:3]).tolist()


def test_a_mistyped_column_or_option_gets_the_nearest_name(tmp_path):
    with pytest.raises(md.ConfigError, match="Did you mean 'kind'"):
        packed(tmp_path, CLEAN, label="kinds")
    with pytest.raises(md.ConfigError, match="Did you mean 'label'"):
        packed(tmp_path, CLEAN, labels="kind")


def test_the_ucr_archive_needs_no_option(tmp_path, public_data):
    path = public_data / "ucr" / "ECG200_TRAIN.tsv"
    data, label, _ = packed(tmp_path, path.read_bytes())
    expected = np.loadtxt(path)
    assert np.array_equal(data, expected[:, 1:].astype(np.float32))
    assert label == expected[:, 0].tolist()


@settings(max_examples=150)
@given(
    rows=st.lists(st.lists(st.integers(-(10**6), 10**6), min_size=3, max_size=3), min_size=1, max_size=6),
    digits=st.integers(0, 4),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    title=st.sampled_from(["", "Results\n\n", "Run 3; gain 1,5\n"]),
    header=st.booleans(),
    names=st.lists(st.sampled_from(["a b", "x;y", "p,q", 'say "hi"', "=1"]), min_size=6, max_size=6),
)
def test_no_table_is_read_wrongly_without_a_word(tmp_path_factory, rows, digits, delimiter, mark, title, header, names):
    values, text = np.array(rows) / 10**digits, io.StringIO()
    cells = [[*(f"{x:.{digits}f}".replace(".", mark) for x in row), k] for row, k in zip(values, names, strict=False)]
    csv.writer(text, delimiter=delimiter).writerows([["a", "b", "c", "d"]] * header + cells)
    try:
        data, label, _ = packed(tmp_path_factory.mktemp("table"), title + text.getvalue(), label="last")
    except md.DataError:
        assert digits == 3 or not header  # 1,234 is unclear, and so is a first row that could be a header
    else:
        assert np.array_equal(data, values.astype(np.float32))
        assert label == names[: len(rows)]


@settings(max_examples=150)
@given(
    remarks=st.lists(st.text('a1 ,;\t"\n', max_size=6), min_size=2, max_size=5),
    place=st.integers(0, 3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_no_text_in_a_dropped_column_moves_the_other_cells(tmp_path_factory, remarks, place, delimiter, quoting):
    rows, text = [["a", "b", "label"], *([k + 0.5, -k, f"x {k}"] for k in range(len(remarks)))], io.StringIO()
    for row, remark in zip(rows, ["remark", *remarks], strict=True):
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerow([*row[:place], remark, *row[place:]])
    data, label, _ = packed(tmp_path_factory.mktemp("table"), text.getvalue(), drop="remark", delimiter=delimiter)
    assert (data.tolist(), label) == ([row[:2] for row in rows[1:]], [row[2] for row in rows[1:]])
