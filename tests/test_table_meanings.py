"""What a training table's cells and columns mean."""

import gzip
import json
import pickle
import warnings
import zlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import putchunk

from cbm_sanity.data import ImageFiles, table
from cbm_sanity.data.descriptions import read_descriptions
from cbm_sanity.experiments.parameters import _options, read_parameters
from cbm_sanity.tables.cells import names_like, numbers
from cbm_sanity.tables.sheets import read_sheet

pytestmark = pytest.mark.filterwarnings("ignore::cbm_sanity.tables.TableWarning")
N = 24
NAN = np.nan


def frame(**columns):
    "A feature, a concept and a label. Further columns are repeated to fill the rows."
    base = {"size": np.arange(N) / 7 + 0.1, "lid": [0, 1, 1], "label": ["cup", "jug"]} | columns
    filled = {k: np.resize(np.array(v, object), N) for k, v in base.items() if v is not None}
    return pd.DataFrame(filled)


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        rows.to_csv(tmp_path / "t.csv", index=False)
        return table(tmp_path / "t.csv", **options)

    return load


def pictures(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(folder / name)
    return list(names)


def shades(data):
    return [data.picture(row).getpixel((0, 0))[0] for row in range(len(data))]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "-1"], {}, [1, 0]),
        (["1.0", "−1"], {}, [1, 0]),
        (["X", ""], {}, [1, 0]),
        (["✓", ""], {}, [1, 0]),
        (["+", "-"], {}, [1, 0]),
        (["Present", "absent", "?"], {}, [1, 0, NAN]),
        (["1.0", "0.0", "-1.0", ""], {"missing": -1}, [1, 0, NAN, NAN]),
        (["1.0", "0.0", "-1.0", ""], {"present": "-1", "absent": "blank"}, [1, 0, 1, 0]),
        (["1", "", "-1"], {"missing": "blank"}, [1, NAN, 0]),
        (["1", ""], {"absent": "lid:blank", "missing": "blank"}, [1, 0]),
        (["P", "A"], {"present": {"lid": "P"}, "absent": {"l*": ["A"]}}, [1, 0]),
        (["1", "2", "9"], {"present": 1, "absent": 2, "missing": 9}, [1, 0, NAN]),
        (["typical", "atypical", "absent"], {"present": "typical, atypical"}, [1, 1, 0]),
    ],
)
def test_codes_of_yes_and_no(load, cells, options, expected):
    data = load(frame(lid=cells), **options)
    assert data.concept_names == ("lid",)
    np.testing.assert_array_equal(data.concepts[: len(cells), 0], expected)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"lid": ["1.0", "0.0", "-1.0", ""]}, r"row 4, column 'lid'.*missing=\"-1\""),
        ({"lid": ["1", "-1"], "foot": [0, 1]}, "'lid'.*doubtful code"),
        ({"lid": ["1", "-1", ""]}, "doubtful code"),
        ({"lid": ["1", ""]}, r"never absent.*absent=\"blank\""),
        ({"lid": ["tall", ""]}, "never absent"),
        ({"lid": ["yes", "no", "yse"]}, "'yse' is a doubtful code"),
        ({"lid": ["good", "bad", "no majority"]}, 'missing="no majority"'),
        ({"lid": ["1", "2", "3", "99"]}, "'99' is a doubtful code"),
        ({"label": ["EU", "NA"]}, 'keep="NA"'),
        ({"label": [-1, 0, 1]}, 'may mean that the row has no label.*missing="-1"'),
        ({"label": ["1", "2", "no majority"]}, "looks like a missing label"),
    ],
)
def test_doubtful_codes_are_asked_about(load, columns, message):
    with pytest.raises(ValueError, match=message):
        load(frame(**columns), input_columns="size")


def test_unknown_can_be_an_answer_and_no_majority_none(load):
    rows = frame(lid=["good", "unknown", "no majority"], label=[1, 2, 1, "no majority"])
    options = _options("data_options", "missing=no majority, keep=unknown")
    data = load(rows, **options)
    assert data.concept_names == ("lid=good", "lid=unknown") and data.class_names == ("1", "2")
    np.testing.assert_array_equal(data.concepts[:3], [[1, 0], [0, 1], [NAN, NAN]])
    assert len(data) == 18 and "6 of 24 rows have no label" in " ".join(data.notes)
    with pytest.raises(ValueError, match="which is most"):
        load(rows, missing="no majority, label:1")


def test_classes_may_be_called_na_or_differ_in_case(load):
    assert load(frame(label=["EU", "NA"]), keep="label:NA").class_names == ("EU", "NA")
    cases = frame(label=["A", "a", "B"])
    with pytest.raises(ValueError, match='keep="A,a"; if not, merge="label:a->A"'):
        load(cases)
    assert load(cases, merge="label:a->A").class_names == ("A", "B")
    with pytest.warns(UserWarning, match="Cup and cup are read as one value"):
        assert len(load(frame(label=["Cup", "cup", "jug"])).class_names) == 2
    assert load(cases, keep="A,a").class_names == ("A", "a", "B")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"lid": ["1"]}, {}, "lid is never absent"),
        ({"lid": ["1", "NA"]}, {}, 'never absent.*absent="lid:na"'),
        ({"lid": ["red", "blue", "unknown"]}, {}, "'unknown' is read as missing"),
        ({}, {"missing": "-7"}, "has no effect"),
        ({"size": [-1, -2.5, *np.arange(6) / 3]}, {"missing": -1}, "-1 stays a number in size"),
        ({"annotator": ["ann", "bob"]}, {}, "Neither inputs nor concepts.*annotator"),
    ],
)
def test_assumptions_are_warned_of_and_kept(load, columns, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        data = load(frame(**columns), **options)
    assert {str(warning.message) for warning in caught} <= set(data.notes)


def test_a_tables_option_given_as_a_notebook_parameter():
    namespace = {"group_column": "pot", "dataset": "table"}
    with pytest.raises(ValueError, match='-p data_options "group_column='):
        read_parameters("05_swap", namespace)


def test_a_code_cannot_mean_two_things(load):
    with pytest.raises(ValueError, match="declared as both"):
        load(frame(), missing="0", absent="0")


def test_bookkeeping_is_left_out_and_the_roles_are_shown(load):
    extras = {
        "case": 100 + np.random.default_rng(0).permutation(N),
        "slide": [f"S-{n * 7}" for n in range(N)],
        "fold": [0, 1, 2],
        "rater_id": [1, 2],
        "seen": ["2024-01-02", "2024-03-04"],
        "class_name": ["Cup", "Jug"],
        "Do not consider this image": [0, 0, 1],
        "notes": ["", "", "a bit blurred"],
    }
    data = load(frame(**extras))
    assert data.fingerprint == load(frame()).fingerprint
    assert data.notes[0].startswith("Inputs: size. Concepts: lid. Label: label. Left out: case, s")
    assert load(frame(**extras), concept_columns="fold").concepts.shape == (N, 3)


def test_data_under_the_names_of_bookkeeping_is_kept(load):
    data = load(frame(fold=[0, 1], has_url=["yes", "no"], refractive_idx=np.arange(N) / 9 + 1.01))
    assert data.concept_names == ("lid", "fold", "has_url") and data.inputs.shape == (N, 2)
    assert load(frame(size=None, comment=[f"pot number {n}" for n in range(N)])).kind == "text"


def test_a_coordinate_called_y_is_asked_about(load):
    rows = frame(label=None, x=np.arange(N) / 3, y=[0, 1, 2, 3], kind=["a", "b"])
    with pytest.raises(ValueError, match="Set label_column: y, kind"):
        load(rows)
    assert load(frame(label=None, y=[0, 1, 2])).class_names == ("0", "1", "2")


def test_categorical_inputs(load):
    rows = frame(site=["arm", "leg", ""], ward=[3, 5], size=[1.5, -999])
    data = load(rows, concept_columns="lid", keep="ward:3", missing="size:-999")
    expected = [[1.5, 1, 0, 1, 0], [NAN, 0, 1, 0, 1], [1.5, NAN, NAN, 1, 0]]
    np.testing.assert_array_equal(data.inputs[:3], expected)


def test_an_id_names_the_picture_and_other_attributes_are_no_inputs(load, tmp_path):
    names = [f"{n:06}.png" for n in range(N)]
    rows = frame(size=None, image_id=names, lid=[1, -1], foot=[-1, 1, 1])
    with pytest.raises(ValueError, match=r"not an existing image.*image_dir"):
        load(rows, concept_columns="lid")
    pictures(tmp_path, names)
    data = load(rows, concept_columns="lid")
    assert shades(data) == list(range(N)) and data.concept_names == ("lid",)


def test_a_list_with_a_count_line_and_no_name_for_its_ids(tmp_path):
    names = pictures(tmp_path, [f"{n}.png" for n in range(6)])
    lines = [f"{name} {(-1) ** n:2} {1 - 2 * (n < 2):2} -1" for n, name in enumerate(names)]
    (tmp_path / "list.txt").write_text("\n".join(["6", "Lid Teapot Foot ", *lines]))
    data = table(tmp_path / "list.txt", label_column="Teapot", concept_columns="Lid")
    assert shades(data) == list(range(6)) and data.concepts[:, 0].tolist() == [1, 0] * 3


def test_a_folder_of_pictures(tmp_path):
    ids = [f"IMD{n:03}" for n in range(N)]
    pictures(tmp_path / "images", [f"part{n % 2}/{name.lower()}.bmp" for n, name in enumerate(ids)])
    (tmp_path / "meta").mkdir()
    frame(name=ids).to_csv(path := tmp_path / "meta" / "t.csv", index=False)
    assert table(path).kind == "features"
    for folder in ("../images", tmp_path / "images"):
        assert shades(table(path, image_dir=folder)) == list(range(N))
    with pytest.raises(ValueError, match="names none"):
        table(path, image_dir=tmp_path / "meta")
    pictures(tmp_path / "images", ["masks/IMD003.png"])
    with pytest.raises(ValueError, match=r"row 5.*names several files"):
        table(path, image_dir="../images")


def test_two_columns_of_pictures(load, tmp_path):
    near, far = (pictures(tmp_path, [f"{k}/{n}.png" for n in range(N)]) for k in ("near", "far"))
    with pytest.raises(ValueError, match="Several columns name pictures: near, far"):
        load(frame(size=None, near=near, far=far))
    assert load(frame(size=None, near=near, far=far), input_columns="far").concepts.shape[1] == 1
    bare_names = [f"{n}.png" for n in range(N)]
    assert shades(load(frame(size=None, name=bare_names, path=near))) == list(range(N))


def test_groups_stay_whole(load):
    items = [f"i{n // 2}" for n in range(N)]
    rows = frame(item_id=items, label=["cup", "cup", "jug", "jug"])
    with pytest.warns(UserWarning, match="Ids repeat in item_id"):
        found = load(rows)
    with warnings.catch_warnings(action="error"):
        named = load(rows.rename(columns={"item_id": "pot"}), group_column="pot")
    own_split = load(rows.assign(split=["train"] * 20 + ["test"] * 4))
    for data in (found, named, own_split):
        assert data.groups.tolist() == items and set(data.split) == {"train", "val", "test"}
        assert (data.split[::2] == data.split[1::2]).all()
    assert load(rows, group_column="none").groups is None
    cut = rows.assign(split=["train", "test"] * 12)
    with pytest.raises(ValueError, match=r'cuts through 12 groups.*split_column="none"'):
        load(cut)
    assert (load(cut, split_column="none").split == found.split).all()
    with pytest.warns(UserWarning, match="cuts through 12 groups"):
        assert (load(cut, group_column="item_id").split[1::2] == "test").all()
    with pytest.raises(ValueError, match="too few to split"):
        load(frame(pot=["a", "b"]), group_column="pot")


def test_a_flag_as_the_split(load):
    data = load(frame(is_train=[1, 1, 0]))
    assert data.concept_names == ("lid",) and (data.split[2::3] == "test").all()


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl", "t.json", "t.csv.gz", "t.npz"])
def test_formats(load, tmp_path, name):
    rows, path = frame(colour=["red", "blue"]).infer_objects(), tmp_path / name
    writers = {
        "t.parquet": rows.to_parquet,
        "t.jsonl": lambda p: p.write_text("\n".join(map(json.dumps, rows.to_dict("records")))),
        "t.json": lambda p: p.write_text(json.dumps(rows.to_dict("records"))),
        "t.csv.gz": rows.to_csv,
        "t.npz": lambda p: np.savez(p, **{c: rows[c].tolist() for c in rows}),
    }
    writers[name](path)
    assert table(path).fingerprint == load(rows).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([1]), "pickle.*pandas.read_pickle"),
        (gzip.compress(pickle.dumps([1])), "pickle"),
        (gzip.compress(b"a,b\n1,2\n")[:-9], "damaged gzip"),
        (b"PAR1 cut short", "not valid Parquet"),
        (b'{"a": 1}\n{"a": ', "not valid JSON"),
        (b'a,b\n1,"open\n2,3\n', "quote is never closed"),
        ("a,b\n1,2\n".encode("utf-16-le"), "Save it as UTF-8"),
        (b"", "holds no table"),
    ],
)
def test_files_that_are_refused(tmp_path, content, message):
    (tmp_path / "t.dat").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        table(tmp_path / "t.dat")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_numbers_come_back_exactly(values):
    points = pd.DataFrame({"a": ["0.5", *map(repr, values)]})
    commas = points.map(lambda cell: cell.replace(".", ","))
    for cells in (points, commas):
        assert numbers(cells, ["a"])[1:, 0].tolist() == values


@given(st.lists(st.text('ab ,;"\n✓é', min_size=1).map("<{}>".format), min_size=2, max_size=5))
def test_quoted_text_comes_back_as_it_was(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    pd.DataFrame({"n": "x", "text": texts, "label": "y"}).to_csv(path, index=False)
    assert read_sheet(path)["text"].tolist() == texts


def test_signs_in_names_count():
    pairs = [("size>5", "size<5"), ("CD4+", "CD4-"), ("!red", "red"), ("lid=-1", "lid=1")]
    assert not any(names_like([first], [second])[first] for first, second in pairs)


RAMP = np.linspace(0, 1, 16).reshape(4, 4)


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        ((RAMP * 4095).astype(np.uint16), "png"),
        ((RAMP * 255).astype(np.uint16), "png"),
        ((RAMP * 65535).astype(np.uint16), "tif"),
        ((RAMP * 4000 - 1000).astype(np.int32), "tif"),
        (RAMP.astype(np.float32), "tif"),
        ((RAMP / 50).astype(np.float32), "tif"),
    ],
)
def test_deep_pictures_share_one_scale(tmp_path, values, suffix):
    paths = [tmp_path / f"{name}.{suffix}" for name in ("dim", "ramp")]
    Image.fromarray(np.minimum(values, values[1, 1])).save(paths[0])
    Image.fromarray(values).save(paths[1])
    dim = pickle.loads(pickle.dumps(ImageFiles(paths).take([0])))
    np.testing.assert_allclose(np.asarray(ImageFiles(paths)[1])[..., 0], RAMP * 255, atol=1)
    assert dim[0].getextrema()[0] == (0, 85)
    assert dim.fingerprint != ImageFiles(paths[:1]).fingerprint


def test_a_range_for_deep_pictures(tmp_path):
    paths = [tmp_path / "12.png", tmp_path / "16.png"]
    for path, white in zip(paths, (4095, 65535), strict=True):
        Image.fromarray((RAMP * white).astype(np.uint16)).save(path)
    with pytest.raises(ValueError, match="1 of 2 deep pictures are nearly black"):
        ImageFiles(paths)[0]
    assert ImageFiles(paths, pixel_range=(0, 4095))[0].getextrema()[0] == (0, 255)
    with pytest.raises(ValueError, match="black and then white"):
        ImageFiles(paths, pixel_range=(5, 5))
    with pytest.raises(ValueError, match="Leave it out"):
        ImageFiles([tmp_path / pictures(tmp_path, ["8.png"])[0]], pixel_range=(0, 9))


def test_twelve_bits_in_deep_colour_are_refused(tmp_path):
    def write(value):
        with (tmp_path / "rgb.png").open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            putchunk(file, b"IHDR", bytes([0, 0, 0, 1, 0, 0, 0, 1, 16, 2, 0, 0, 0]))
            putchunk(file, b"IDAT", zlib.compress(b"\0" + value.to_bytes(2) * 3))
            putchunk(file, b"IEND")
        return ImageFiles([tmp_path / "rgb.png"])

    assert write(0x8000)[0].getpixel((0, 0)) == (128, 128, 128)
    with pytest.raises(ValueError, match="would be read as black"):
        write(4095)[0]


def test_descriptions_one_a_line(tmp_path, tiny):
    (tmp_path / "d.txt").write_text('"C"-shaped handle\r\n\r\na narrow, long spout\r\n')
    found = read_descriptions(tmp_path / "d.txt", tiny)
    assert [entry.text for entry in found] == ['"C"-shaped handle', "a narrow, long spout"]
    (tmp_path / "d.json").write_text("[" * 10**5)
    with pytest.raises(ValueError, match="nested too deeply"):
        read_descriptions(tmp_path / "d.json", tiny)
