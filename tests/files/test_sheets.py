import h5py
import numpy as np
import pandas as pd
import pytest

import minidl as md
from minidl.files import table

FRAME = pd.DataFrame({"a": [0.1, 1234.5, -2e-7], "n": pd.array([1, None, 3]), "kind": ["x", "two, words", "x"]})


def check(path, **options):
    notes = md.pack(path, path.with_suffix(".h5"), on_bad_row="keep", force=True, **options)
    with h5py.File(path.with_suffix(".h5")) as file:
        np.testing.assert_array_equal(file["data"], np.float32([[0.1, 1], [1234.5, np.nan], [-2e-7, 3]]))
        assert file["label"].asstr()[()].tolist() == FRAME.kind.tolist()
        assert file["data"].attrs["columns"].tolist() == ["a", "n"]
    return " ".join(notes)


def test_parquet_is_read_in_blocks_without_its_index(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(table, "BLOCK_CELLS", 8)
    FRAME.set_axis([7, 3, 7]).assign(trace=[[1], [2], [3]]).to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(md.DataError, match="column 'trace' holds lists"):
        check(path)
    check(path, drop="trace")


def test_the_sheet_is_the_largest_unless_another_is_like_it(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["by the north lab"]}).to_excel(book, sheet_name="About", index=False)
        FRAME.to_excel(book, sheet_name="2023", index=False)
    assert "'2023'" in check(path)
    with pd.ExcelWriter(path, mode="a") as book:
        pd.concat([FRAME] * 2).to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(md.DataError, match=r"\['2023', '2024'\].*--key"):
        check(path)
    check(path, key="2023")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(md.DataError, match="cannot be read"):
        check(path)


def test_merged_cells_fill_their_rows_and_formulas_without_values_are_noted(tmp_path):
    sheet = (book := pytest.importorskip("openpyxl").Workbook()).active
    for row in (
        ["age", "dose", "twice", "label"],
        [None, "mg"],
        [50, 1, "=2*B3", 0],
        [None, 2, None, 1],
        [None, 3, 6, 1],
    ):
        sheet.append(row)
    for cells in "A1:A2", "A3:A4":
        sheet.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    assert "C3 have no value" in " ".join(md.pack(tmp_path / "t.xlsx", tmp_path / "t.h5", on_bad_row="keep"))
    with h5py.File(tmp_path / "t.h5") as file:
        np.testing.assert_array_equal(file["data"], [[50, 1, np.nan], [50, 2, np.nan], [np.nan, 3, 6]])
