import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cbm_sanity.data import ConceptDataset, ImageFiles, awa, digit_sums, shapes

RULES = {
    "shape_color": lambda c: np.select(
        [
            c.shape_circle & c.color_red,
            c.shape_circle,
            c.shape_square & c.color_red,
            c.shape_square,
        ],
        range(4),
        4,
    ),
    "shape_position": lambda c: np.where(
        c.shape_triangle, 4, 2 * c.shape_square + c.position_right
    ),
    "color_size": lambda c: np.where(c.color_green, 4, 2 * c.color_blue + c.size_large),
    "mixed": lambda c: np.select(
        [
            c.color_green & c.shape_triangle,
            c.size_large & c.position_left,
            c.size_small & c.shape_square,
            c.color_blue & c.position_right,
        ],
        range(4),
        4,
    ),
}


@pytest.mark.parametrize("task", RULES)
def test_shapes_labels_follow_the_rules(task):
    data = shapes(task, n_train=300, n_val=1, n_test=1)
    concepts = pd.DataFrame(data.concepts == 1, columns=data.concept_names)
    assert (data.labels == RULES[task](concepts)).all()


def test_shapes_pictures_show_their_concepts():
    data = shapes()
    assert [len(part) for part in (data.train, data.val, data.test)] == [2000, 500, 1000]
    ink = (255 - data.inputs.min(axis=3)).astype(float)
    centre = (ink.sum(axis=1) @ np.arange(32)) / ink.sum(axis=(1, 2))
    assert ((centre < 15.5) == data.concepts[:, 8]).all()
    strongest = data.inputs.sum(axis=(1, 2)).argmax(axis=1)
    assert (np.array([0, 2, 1])[strongest] == data.concepts[:, 3:6].argmax(axis=1)).all()


def test_no_digit_glyph_is_in_both_training_and_test():
    data = digit_sums()

    def glyphs(part):
        return {half.tobytes() for picture in part.inputs for half in np.split(picture, 2, axis=1)}

    assert not glyphs(data.train) & glyphs(data.test)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"concepts": [[2], [0]]}, "must be 0, 1"),
        ({"labels": [0]}, "lengths differ"),
        ({"labels": [0, -1]}, "count from 0"),
        ({"split": ["train", "dev"]}, "Valid: train, val, test"),
        ({"concept_names": ["a", "b"]}, "2 concept names for 1"),
        ({"inputs": np.zeros((2, 3, 8, 8))}, "uint8 pictures"),
    ],
)
def test_bad_data_sets_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ConceptDataset(**{"inputs": [[1], [2]], "concepts": [[1], [0]], "labels": [0, 1]} | change)


def test_loader_gives_features_texts_and_photographs(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    Image.new("RGBA", (30, 20), (0, 0, 0, 0)).save(paths[0])
    Image.new("I;16", (20, 40), 65535).save(paths[1])
    batches = [
        next(iter(ConceptDataset(inputs, [[1], [0]], [0, 1]).loader()))[0]
        for inputs in ([[1], [2]], ["one", "two"], ImageFiles(paths))
    ]
    assert batches[0].tolist() == [[1], [2]] and list(batches[1]) == ["one", "two"]
    assert batches[2].shape == (2, 3, 224, 224) and (batches[2] == 1).all()


def test_awa_reads_the_real_tables(real_data, tmp_path):
    root = tmp_path / "Animals_with_Attributes2"
    for name in ("antelope", "grizzly+bear"):
        (root / "JPEGImages" / name).mkdir(parents=True)
        (root / "JPEGImages" / name / "._0.jpg").write_text("a macOS leftover")
        for number in range(5):
            Image.new("RGB", (8, 8)).save(root / "JPEGImages" / name / f"{number}.jpg")
    for table in (real_data / "awa").iterdir():
        (root / table.name).write_bytes(table.read_bytes())
    data = awa(tmp_path, classes="grizzly bear, 1")
    assert data.class_names == ("antelope", "grizzly bear") and data.concepts.shape == (10, 85)
    assert data.to_dataframe().groupby("class")["black"].mean().tolist() == [0, 1]
    assert [len(part) for part in (data.train, data.val, data.test)] == [6, 2, 2]
    with pytest.raises(FileNotFoundError, match=r"killer\+whale has no images"):
        awa(root)
