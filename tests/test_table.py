import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cbm_sanity import swap_test
from cbm_sanity.data import table
from cbm_sanity.training import train

CLEAN = """weight,length,round,colour,label,split
150.5,7.25,yes,red,äpfel,train
1120.25,18.5,no,yellow,banana,train
162.5,7.5,,green,äpfel,val
118.75,19.25,no,unknown,banana,test
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1120", "1.120").encode(),
    "sep line": f"sep=;\n{GERMAN}".encode(),
    "title": f"Fruit, as weighed\n\n{CLEAN}".encode(),
    "padded title": f"Fruit;;;;;\n;;;;;\n{GERMAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "spellings": CLEAN.replace("yes", "TRUE")
    .replace(",no,", ",0.0,")
    .replace("unknown", "NA")
    .encode(),
    "exponents": CLEAN.replace("yes", "1.000e+00").replace(",no,", ",0E+00,").encode(),
    "code fence": f"```csv\n{CLEAN}```\n".encode(),
    "row names": "".join(f'"{i or ""}",{line}\n' for i, line in enumerate(CLEAN.split())).encode(),
}


def load(folder, content, **options):
    (folder / "mine.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return table(folder / "mine.csv", **options)


def test_the_clean_file(tmp_path):
    data = load(tmp_path, CLEAN)
    assert data.inputs[:, 0].tolist() == [150.5, 1120.25, 162.5, 118.75]
    assert data.concept_names == ("round", "colour=green", "colour=red", "colour=yellow")
    np.testing.assert_array_equal(data.concepts[2:], [[np.nan, 1, 0, 0], [0, *[np.nan] * 3]])
    assert [data.class_names[label] for label in data.labels] == ["äpfel", "banana"] * 2


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert load(tmp_path, SAVED[name]).fingerprint == load(tmp_path, CLEAN).fingerprint


def test_workbooks(tmp_path):
    clean, frame = load(tmp_path, CLEAN), pd.read_csv(tmp_path / "mine.csv")
    frame.to_excel(tmp_path / "one.xlsx", index=False, startrow=2, startcol=1)
    assert table(tmp_path / "one.xlsx").fingerprint == clean.fingerprint
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        frame.head(2).to_excel(book, sheet_name="draft")
        frame.to_excel(book, sheet_name="final")
    with pytest.raises(ValueError, match="sheets draft, final"):
        table(tmp_path / "two.xlsx")
    assert table(tmp_path / "two.xlsx", sheet="final").fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "fruit", "Set label_column"),
        ("162.5", "16x", r"row 4, column 'weight'"),
        ("banana,test", ",test", r"row 5, column 'label'.*missing label"),
        (",val", ",later", "row 4.*not a split"),
        ("length", "weight", "more than one column called weight"),
        ("7.25,", "7.25,1,", "row 2: 'train' is in a column that has no name"),
    ],
)
def test_faults_are_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, CLEAN.replace(old, new))


def test_unclear_roles_name_the_parameters(tmp_path):
    coded = CLEAN.replace("red", "2").replace("yellow", "3").replace("green", "2")
    with pytest.raises(ValueError, match=r"colour is unclear.*input_columns, concept_columns"):
        load(tmp_path, coded)
    assert load(tmp_path, coded, concept_columns="round, col*").inputs.shape == (4, 2)
    assert load(tmp_path, coded, input_columns="weight,length,colour").concept_names == ("round",)


def test_images_with_windows_paths_and_a_missing_one(tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(4):
        Image.new("RGB", (9, 9), number).save(tmp_path / "pictures" / f"{number}.png")
    text = "file,red,label\n" + "".join(f"pictures\\{i}.png,{i % 2},{i % 2}\n" for i in range(4))
    assert load(tmp_path, text).picture(3).getpixel((0, 0)) == (3, 0, 0)
    with pytest.raises(ValueError, match=r"row 4.*7\.png.*not an existing image"):
        load(tmp_path, text.replace("2.png", "7.png"))


def test_slices_reach_the_readout(tmp_path):
    data = load(tmp_path, CLEAN, slice_columns="colour")
    assert data.concept_names == ("round",)
    assert train(data, seeds=0, epochs=1).readout("val").slices["colour"].tolist() == ["green"]


def test_texts_go_through_the_sentence_encoder(tmp_path):
    rows = [
        f'"On day {day}, the soup was {word}",{int(word == "delicious")},{word}'
        for day in range(30)
        for word in ("delicious", "disgusting")
    ]
    data = load(tmp_path, "\n".join(["review,tasty,label", *rows]))
    assert data.kind == "text"
    assert swap_test(train(data, seeds="0,1", epochs=40).readout()).agreement > 0.9
