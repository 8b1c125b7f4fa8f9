"""Tables in the layouts that people have, and files that unpack to too much."""

import gzip
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from typer.testing import CliRunner

from cbm_sanity import Readout
from cbm_sanity.cli.main import app
from cbm_sanity.data import ConceptDataset, table
from cbm_sanity.experiments.parameters import _options
from cbm_sanity.tables.sheets import read_sheet

pytestmark = pytest.mark.filterwarnings("ignore::cbm_sanity.tables.TableWarning")
N, NAMES = 60, ["handle", "lid", "spout"]
RNG = np.random.default_rng(0)
C = RNG.integers(0, 2, (N, 3))
FOUND = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in C]
BASE = pd.DataFrame(
    {
        "id": [f"pot{n}" for n in range(N)],
        "size": RNG.normal(size=N).round(2),
        "label": np.resize(["cup", "jug", "pot"], N),
    }
)
POTS = BASE.join(pd.DataFrame(C, columns=NAMES))


@pytest.fixture
def load(tmp_path):
    def load(rows=POTS, **options):
        text = rows if isinstance(rows, str) else rows.to_csv(index=False)
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return table(tmp_path / "t.csv", **options)

    return load


def is_pots(data):
    return np.array_equal(data.concepts, C) and np.array_equal(data.inputs[:, 0], BASE["size"])


def joined(separator, nothing="none"):
    return lambda found: separator.join(found) or nothing


@pytest.mark.parametrize(
    "written",
    [
        *map(joined, ["&", "; ", "|", ", ", " + ", "/", "\n", " and "]),
        lambda found: "&".join(found[::-1]).title() or "no",
        str,
        json.dumps,
        lambda found: "{" + ",".join(found) + "}",
        lambda found: str(np.array(found)),
        lambda found: found[0] if len(found) == 1 else json.dumps({"choices": found}),
    ],
)
def test_several_findings_in_a_cell(load, written):
    data = load(BASE.assign(parts=list(map(written, FOUND))))
    assert is_pots(data) and not data.exclusive
    assert [name.lower() for name in data.concept_names] == [f"parts={name}" for name in NAMES]


def test_findings_in_parquet_and_as_numbers(load, tmp_path):
    BASE.assign(parts=FOUND).to_parquet(tmp_path / "t.parquet")
    assert is_pots(table(tmp_path / "t.parquet"))
    assert is_pots(load(BASE.assign(parts=[np.flatnonzero(row).tolist() for row in C])))


def test_doubts_about_findings_are_asked_about(load):
    blanks = BASE.assign(parts=list(map(joined("&", ""), FOUND)))
    with pytest.raises(ValueError, match=r'nobody looked.*absent="blank".*missing="blank"'):
        load(blanks)
    assert is_pots(load(blanks, absent="blank"))
    assert np.isnan(load(blanks, missing="blank").concepts).all(1).tolist() == [
        not f for f in FOUND
    ]
    unusual = [list(map(joined(mark), FOUND)) for mark in " _-、"]
    for cells in (*unusual, np.resize(["head", "head/neck", "arm"], N)):
        with pytest.raises(ValueError, match=r'list_columns="parts".*list_columns="none"'):
            load(BASE.assign(parts=cells))
        assert not load(BASE.assign(parts=cells), list_columns="parts").exclusive
        assert load(BASE.assign(parts=cells), list_columns="none").exclusive
    with pytest.raises(ValueError, match="a digit for each concept"):
        load(BASE.assign(c=["".join(map(str, row)) for row in C]), concept_columns="c")
    pairs = BASE.assign(c=[[n % 2, 2 + n % 3] for n in range(N)])
    assert load(pairs, list_columns="c").concepts.sum(axis=1).tolist() == [2] * N
    texts = ["[deleted]", *(f"a pot, which is number {n}" for n in range(1, N))]
    assert load(POTS.drop(columns="size").assign(text=texts)).kind == "text"
    phrases = np.resize(["head/neck", "dark red", "red", "light red", "1,5", "1"], N)
    assert len(load(BASE.assign(parts=phrases)).exclusive[0]) == 6


@pytest.mark.parametrize(
    "written",
    [
        lambda row: str(row.tolist()),
        lambda row: str(row.astype(float)),
        lambda row: str(tuple((row > 0).tolist())),
        lambda row: str(list(row)),
        lambda row: json.dumps(list(map(str, row))),
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
        lambda row: " ".join(map(str, row)),
        lambda row: ";".join(map(str, row)),
        lambda row: dict(zip(NAMES, row.tolist(), strict=True)),
    ],
)
def test_lists_of_numbers_in_cells(load, written):
    rows = BASE.assign(c=list(map(written, C)))
    assert is_pots(load(rows)) and is_pots(load(rows, concept_columns="c"))


@pytest.mark.parametrize("cell", ["[1, 1]", "[1 0 ... 1]", '[{"value": 1}]'])
def test_a_list_that_is_unlike_the_others(load, cell):
    with pytest.raises(ValueError, match=r"equally long|is nested"):
        load(BASE.assign(c=[*map(str, C[1:].tolist()), cell]), concept_columns="c")


@pytest.mark.parametrize("orient", ["records", "index", "columns", "split", "table", "lists"])
@pytest.mark.parametrize("index", [None, "id"])
def test_json_as_pandas_writes_it(tmp_path, orient, index):
    rows = POTS.set_index(index) if index else POTS
    text = json.dumps(rows.to_dict("list")) if orient == "lists" else rows.to_json(orient=orient)
    (tmp_path / "t.json").write_text(text)
    assert is_pots(table(tmp_path / "t.json"))


def test_json_with_several_lists_of_records(tmp_path):
    records = POTS.to_dict("records")
    (tmp_path / "t.json").write_text(json.dumps({"old": records[:9], "new": records, "info": {}}))
    with pytest.raises(ValueError, match='sheet="old"'):
        table(tmp_path / "t.json")
    assert is_pots(table(tmp_path / "t.json", sheet="new"))


@pytest.mark.parametrize("separator", [",", " ", "\t"])
def test_a_file_without_a_header_loses_no_row(load, separator):
    text = POTS.to_csv(index=False, header=False, sep=separator)
    assert is_pots(load(text, label_column=2))
    with pytest.raises(ValueError, match="Set label_column: 0, 1, 2"):
        load(text)


@given(st.lists(st.text("ab ,|", max_size=9), max_size=3), st.sampled_from(";\t"))
def test_titles_do_not_choose_the_separator(tmp_path_factory, titles, separator):
    path = tmp_path_factory.getbasetemp() / "titles.csv"
    path.write_text("\n".join([*titles, POTS.to_csv(index=False, sep=separator, decimal=",")]))
    assert read_sheet(path).shape == POTS.shape


@pytest.mark.parametrize(("cell", "mark", "value"), [("1.637", ".", 1.637), ("1.637", ",", 1637)])
def test_an_ambiguous_decimal_mark_is_asked_about(load, cell, mark, value):
    text = POTS.assign(size=[cell[:-2] + f"{n + 37}" for n in range(N)]).to_csv(
        index=False, sep=";"
    )
    with pytest.raises(ValueError, match=r'ambiguous. Pass decimal="\." or decimal=","'):
        load(text)
    assert load(text, decimal=mark).inputs[0, 0] == value


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16-le"])
def test_an_encoding_is_named_and_never_detected(tmp_path, encoding):
    POTS.rename(columns={"lid": "крышка"}).to_csv(path := tmp_path / "t.csv", encoding=encoding)
    assert table(path, encoding=encoding).concept_names[1] == "крышка"
    if encoding != "utf-16-le":
        with pytest.warns(UserWarning, match=r"read as Windows-1252.*encoding="):
            table(path)


def workbook(rows=POTS):
    book = openpyxl.Workbook()
    for line in [rows.columns.tolist(), *rows.to_numpy().tolist()]:
        book.active.append(line)
    return book


def test_merged_cells_and_a_sheet_that_explains_the_columns(tmp_path):
    rows = POTS.assign(handle=[1] * 9 + [0] * 51, lid=[1, 0] * 30, spout=[1, 0, 0] * 20)
    book, path = workbook(rows), tmp_path / "t.xlsx"
    page = book.active
    page.insert_rows(1, 2)
    page["A1"], page["D2"], page["A2"] = "Pots", "Parts", "id"
    for area in ("A1:F1", "D2:F2", "A2:A3", "D4:D12", "E4:F4"):
        page.merge_cells(area)
    key = book.create_sheet("Key", 0)
    for name in ["Column", *rows.columns]:
        key.append([name, f"what {name} means"])
    book.save(path)
    np.testing.assert_array_equal(table(path).concepts, rows[NAMES])
    with pytest.raises(ValueError, match="No file has a sheet 'Pots'"):
        table(path, sheet="Pots")


@pytest.mark.parametrize("stored", ["", "0", "1"])
def test_formulas_need_stored_values(tmp_path, stored):
    workbook(POTS.assign(lid=["=1", "=1", *C[2:, 1]])).save(tmp_path / "a.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as old,
        zipfile.ZipFile(tmp_path / "t.xlsx", "w") as new,
    ):
        for name in old.namelist():
            value = f"<v>{stored}</v>".encode()
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", value, old.read(name)))
    if stored == "1":
        assert table(tmp_path / "t.xlsx").concepts[:, 1].tolist() == [1, 1, *C[2:, 1]]
    else:
        with pytest.raises(ValueError, match="formulas in E2, E3 have no stored values"):
            table(tmp_path / "t.xlsx")


ITEMS = np.array([f"i{n // 3}" for n in range(N)], object)


@pytest.mark.parametrize("gap", ["", "NA", "unknown"])
@pytest.mark.parametrize("options", [{}, {"group_column": "item_id"}])
def test_groups_stay_whole_when_ids_are_missing(load, gap, options):
    ids = ITEMS.copy()
    ids[[1, 29, 59]] = gap
    data = load(POTS.assign(item_id=ids), **options)
    assert data.groups[1] == "i0" and len(set(data.groups)) == 22
    assert pd.Series(data.split).groupby(ids).nunique().drop(gap).max() == 1


def test_what_counts_as_a_group(load):
    patients = np.where(np.arange(N) < 45, np.arange(N) // 3 * 7, None)
    data = load(POTS.assign(patient=patients, lesion_id=[f"x{n}" for n in np.arange(N) // 3]))
    assert is_pots(data) and len(set(data.groups)) == 20
    spelt = [f"{n // 3:0{1 + n % 3}}" for n in range(N)]
    assert len(set(load(POTS.assign(group=spelt)).groups)) == 20
    assert load(POTS.assign(class_id=np.arange(N) % 3 + 5)).groups is None
    with pytest.raises(ValueError, match='group_column="subject_id"; if not, group_column="none"'):
        load(POTS.assign(subject_id=np.arange(N) // 10))
    with pytest.raises(ValueError, match="If a blank means the id above it"):
        load(POTS.assign(item_id=np.where(np.arange(N) % 3, "", ITEMS)))


LESIONS = BASE.assign(
    label=np.resize(["blue nevus", "melanoma (in situ)", "Clark nevus", "lentigo", "melanoma"], N),
    streaks=np.resize(["absent", "regular", "irregular"], N),
    vessels=np.resize(["dotted", "comma", "hairpin", "wreath"], N),
    site=np.resize(["arm", "leg"], N),
)


@pytest.mark.parametrize(
    "options",
    [
        _options(
            "data_options",
            "merge=*nevus->nevus, melanoma*->melanoma, streaks:regular, irregular->present, "
            "vessels:comma, hairpin->curved, drop=lentigo, vessels:wreath, slice_columns=site",
        ),
        {
            "merge": {
                "label": {"melanoma": ["melanoma*"], "*": "nevus"},
                "streaks": {"*regular": "present"},
                "vessels": {"curved": ["comma", "hairpin"]},
            },
            "drop": ["lentigo", "vessels:wreath"],
            "slice_columns": ["site"],
        },
    ],
)
def test_merging_and_dropping(load, options):
    data = load(LESIONS.assign(class_name=LESIONS["label"].str.upper()), **options)
    kept = LESIONS[LESIONS["label"] != "lentigo"]
    assert data.class_names == ("melanoma", "nevus")
    assert data.concept_names == ("streaks", "vessels=curved", "vessels=dotted")
    assert (data.labels == kept["label"].str.endswith("nevus")).all()
    assert (data.concepts[:, 0] == (kept["streaks"] != "absent")).all()
    assert (data.concepts[:, 1:].sum(axis=1) == (kept["vessels"] != "wreath")).all()
    assert data.slices["site"].tolist() == kept["site"].tolist()
    assert data.test.slices["label"].tolist() == kept["label"][data.split == "test"].tolist()


def test_merging_findings_and_rules_that_match_nothing(load):
    rows = BASE.assign(parts=list(map(joined("&"), FOUND)))
    data = load(rows, merge="parts:lid, spout->top", drop="parts:handle")
    assert data.concept_names == ("parts=top",) and (data.concepts[:, 0] == C[:, 1:].any(1)).all()
    for options in ({"merge": "mug->cup"}, {"drop": "lid"}):
        with pytest.raises(ValueError, match=r"Nothing to merge or drop.*holds cup, jug, pot"):
            load(rows, **options)
    with pytest.raises(ValueError, match="OLD->NEW"):
        load(rows, merge="cup=jug")


SPLIT = np.array(["train"] * 36 + ["val"] * 12 + ["test"] * 12)


@pytest.mark.parametrize(
    "write",
    [
        lambda rows, path: rows.to_csv(path, index=False),
        lambda rows, path: rows[["id"]].to_csv(path),
        lambda rows, path: rows[["id", "label"]].to_csv(path, index=False),
        lambda rows, path: path.write_text("\n".join(rows["id"] + ".jpg")),
        lambda rows, path: path.write_text("\n".join(["indexes", *map(str, rows.index)])),
        lambda rows, path: path.write_text(" ".join(map(str, rows.index + 1))),
        lambda rows, path: path.write_text(json.dumps(rows.index.tolist())),
    ],
)
def test_splits_as_lists_of_rows(load, tmp_path, write):
    for name in ("train", "val", "test"):
        write(POTS[name == SPLIT], tmp_path / f"{name}.json")
    data = load(splits="train:train.json, valid:val.json, test:test.json")
    assert is_pots(data) and (data.split == SPLIT).all()


def test_splits_as_files_of_their_own(load, tmp_path):
    POTS[36:48].iloc[:, ::-1].to_parquet(tmp_path / "val.parquet", index=False)
    POTS[48:].to_csv(tmp_path / "test.csv", index=False)
    for first in ("", "train:t.csv, "):
        data = load(POTS[:36], splits=f"{first}val:val.parquet, test:test.csv")
        assert is_pots(data) and (data.split == SPLIT).all()
    POTS[48:].replace({"cup": ""}).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(ValueError, match=r"test\.csv, row 2, column 'label'"):
        load(POTS[:36], splits="test:test.csv")


def test_doubts_about_listed_rows(load):
    with pytest.raises(ValueError, match=r'row0, row1.*id_column="row0"'):
        load(splits={"test": [3, 8]})
    assert load(splits={"test": [3, 8]}, id_column="row1").rows("test").tolist() == [2, 7]
    assert (load(splits={"train": range(9), "test": ["9"]}).split[10:] == "").all()
    with pytest.raises(ValueError, match="in another split too"):
        load(splits={"val": ["pot1"], "test": ["pot1", "pot2"]})
    with pytest.raises(ValueError, match="no rows pot77"):
        load(splits={"test": ["pot1", "pot77"]})


def test_large_label_codes_are_not_so_many_classes(load):
    codes = np.resize([7, 10_500, 20_000], N)
    assert load(POTS.assign(label=codes)).class_names == ("7", "10500", "20000")
    readout = Readout(C, labels=codes)
    assert readout.class_names == ("7", "10500", "20000") and readout.labels.max() == 2
    with pytest.raises(ValueError, match="Number the classes from 0"):
        ConceptDataset(C, C, codes)


CAPPED = """
import json, resource, sys
from pathlib import Path
import openpyxl, psutil, pyarrow.parquet
from cbm_sanity.tables.sheets import read_sheet
def cap(kind, value): resource.setrlimit(kind, (value, value))
cap(resource.RLIMIT_DATA, psutil.Process().memory_info().data + 10**9)
cap(resource.RLIMIT_CPU, int(psutil.Process().cpu_times().user) + 30)
found = {}
for path in Path(sys.argv[1]).iterdir():
    try: found[path.name] = read_sheet(path).shape
    except ValueError as error: found[path.name] = str(error)
print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")
def test_small_files_that_unpack_to_too_much(tmp_path):
    def repeated(name, column, times, **options):
        rows = pa.table({"a": column})
        with parquet.ParquetWriter(
            tmp_path / name, rows.schema, compression="zstd", **options
        ) as file:
            for _ in range(times):
                file.write_table(rows)

    text = pa.DictionaryArray.from_arrays(np.zeros(10**5, "i4"), ["x" * 10**5])
    repeated("rows.parquet", np.zeros(10**6, "i1"), 6)
    repeated("lists.parquet", pa.ListArray.from_arrays([0, 10**6], np.zeros(10**6, "i1")), 61)
    repeated("texts.parquet", text, 1, store_schema=False)
    repeated("nested.parquet", pa.ListArray.from_arrays([0, 10**5], text), 1, store_schema=False)
    (tmp_path / "deep.json").write_text('{"a":' * 10**5 + "1" + "}" * 10**5)
    (tmp_path / "keys.json").write_text(json.dumps([{f"k{n}": 1} for n in range(10**5)]))
    (tmp_path / "lines.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 6 * 10**6))
    (tmp_path / "ragged.csv").write_text("a,b\n" + "1,2\n" * 10**5 + "," * 10**4 + "1")
    book = workbook(POTS.sample(2000, replace=True, random_state=0))
    for row in range(1, 2000):
        book.active.cell(row, 16_384).number_format = "0.0"
    book.active.cell(1_048_576, 16_384).number_format = "0.0"
    book.active.merged_cells.add("H1:XFC1048576")
    book.save(tmp_path / "formatted.xlsx")
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found.pop("formatted.xlsx") == [2000, 6] and "too deeply" in found.pop("deep.json")
    assert len(found) == 7 and all("is over the limit" in error for error in found.values()), found


@pytest.mark.parametrize(
    ("above", "separator"),
    [
        ("Pots, shelf A, room 2, May, J. Doe, draft", ","),
        ("Pots, shelf A, room 2, May, J. Doe, draft\nid,size,kind,parts,parts,parts", ","),
        ("Pots, shelf A", ";"),
    ],
)
def test_a_title_as_wide_as_the_table_is_no_header(tmp_path, above, separator):
    pots = POTS.rename(columns={"size": "size, cm"})
    (tmp_path / "t.csv").write_text(
        f"{above}\n{pots.to_csv(index=False, sep=separator, decimal=',')}"
    )
    found = read_sheet(tmp_path / "t.csv")
    assert list(found) == list(pots) and len(found) == N


def test_a_first_example_with_gaps_and_a_rare_class_is_no_header(tmp_path):
    rows = BASE.assign(height=BASE["size"]).to_csv(index=False).partition("\n")[2]
    (tmp_path / "t.csv").write_text(f"id,size,label,height\nodd,NA,vase,unknown\n{rows}")
    assert read_sheet(tmp_path / "t.csv")["label"].iloc[0] == "vase"


@pytest.mark.parametrize("command", ["collect", "compare", "sweep", "audit"])
def test_deep_json_is_refused_in_records_notebooks_and_readouts(tmp_path, command):
    deep, path = "[" * 10**5 + "]" * 10**5, tmp_path / "deep.ipynb"
    path.write_text(deep)
    if command == "audit":
        np.savez(path := tmp_path / "deep.npz", meta=deep)
    error = CliRunner().invoke(app, [command, str(path)]).exception
    assert isinstance(error, ValueError) and path.name in str(error)


def test_an_option_that_is_too_deep_to_parse_stays_text():
    assert _options("data_options", f"a={'-' * 10**5}1") == {"a": f"{'-' * 10**5}1"}
