import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbm_sanity import audit
from cbm_sanity.data import (
    F,
    LabelFormula,
    published_robot_texts,
    published_robots,
    robots,
    sample,
    sudoku,
)
from cbm_sanity.data.robots.inputs import RobotPictures
from cbm_sanity.data.robots.labels import ROBOT_CONCEPTS
from cbm_sanity.training import features, train


def test_the_catalogue_and_its_labels():
    data = robots(
        concept_preset="all", render_images=False, label_formula=LabelFormula(stochastic=False)
    )
    table = data.to_dataframe()
    is_drent = (table["mouth_type"] == 1) & (table["foot_shape"] == 0) & (table["has_knees"] == 1)
    assert data.concepts.shape == (30_720, 19) and ((data.labels == 0) == is_drent).all()
    assert data.labels.mean() == 0.875 and (data.concepts[:, 9:].sum(axis=1) == 1).all()


def test_the_published_split():
    data = published_robots(concept_preset="all", render_images=False)
    assert [len(part) for part in (data.train, data.val, data.test)] == [3800, 3384, 10_000]
    assert sorted(data.train.concepts[:, 9:].sum(axis=0)) == [0] * 4 + [19] * 4 + [1862] * 2
    assert abs(data.test.concepts[:, 9:].mean(axis=0) - 0.1).max() < 0.015


@pytest.mark.parametrize("column", range(9))
def test_every_value_of_a_feature_can_be_told_apart_at_32_px(column):
    n = len(list(ROBOT_CONCEPTS.values())[column])
    values = np.zeros((n, 9), np.int8)
    values[:, column] = range(n)
    pictures = RobotPictures(values, np.zeros(n, int), 32, False).render().astype(int)
    differing = (abs(pictures[:, None] - pictures).max(axis=4) >= 40).sum(axis=(2, 3))
    assert differing[~np.eye(n, dtype=bool)].min() >= 2


def test_own_features_sizes_and_grey():
    own = {"hand_shape": ["round", "edgy"], "has_knees": [False, True]}
    options = {
        "concepts": own,
        "label_formula": LabelFormula(F("hand_shape").edgy - 0.5, stochastic=False),
        "concept_preset": "all",
    }
    small, large = (
        robots(image_size=size, color_mode="grayscale", **options) for size in ("small", "large")
    )
    assert (
        small.labels.tolist() == [0, 0, 1, 1] * 4 and (small.inputs == small.inputs[..., :1]).all()
    )
    assert (small.picture(0).size, large.picture(0).size) == ((8, 8), (600, 600))


@pytest.mark.parametrize("complexity", ["high", "medium", "low"])
def test_texts_are_filled_in_and_a_robot_stays_in_one_split(complexity):
    data = published_robot_texts(template_complexity=complexity, renders_per_robot=2)
    assert not [text for text in data.inputs if "{" in text or "}" in text or "  " in text]
    assert len(set(data.inputs)) >= 7680 and not set(data.train.inputs) & set(data.test.inputs)


@pytest.mark.parametrize(("visible", "failed"), [(None, ["has_knees"]), (True, [])])
def test_the_audit_names_the_knees_unless_they_are_drawn(visible, failed):
    data = sample(
        robots(renders_per_robot=1, visible_joints=visible), test_size=1000, train_size=3800
    )
    check = audit(train(data, regime="independent", seeds=0).readout()).checks["concepts"]
    assert check.figures["failed"] == failed


@given(st.integers(2, 4), st.integers(1, 9), st.floats(0, 1), st.integers(0, 999))
def test_sudoku_concepts_and_labels_come_from_the_board(block, swaps, share, seed):
    options = {
        "block_size": block,
        "max_cell_swaps": swaps,
        "valid_board_ratio": share,
        "seed": seed,
    }
    data, side = sudoku(data_type="tabular", n_boards=10, **options), block**2
    for digits, concepts, label in zip(data.inputs, data.concepts, data.labels, strict=True):
        board = digits.reshape(side, side)
        blocks = [
            board[i : i + block, j : j + block].ravel()
            for i in range(0, side, block)
            for j in range(0, side, block)
        ]
        expected = [
            sorted(unit) == list(range(1, side + 1)) for unit in [*board, *board.T, *blocks]
        ]
        assert concepts.tolist() == expected and label == all(expected)
    assert data.labels.sum() == round(10 * share)


def test_no_glyph_is_in_both_training_and_test_boards_after_a_new_split():
    data = sample(sudoku(n_boards=100), seed=5)
    seen, held = (
        {glyph for row in range(len(part)) for cell in part.inputs.glyphs(row) for glyph in cell}
        for part in (data.train, data.test)
    )
    assert len(held) > 200 and not seen & held and data.picture(0).size == (454, 454)


def test_the_digit_reader_never_trains_on_test_boards():
    data, seen = sudoku(n_boards=20, block_size=2), []

    def spy(cells, **options):
        seen.append(cells)
        return train(cells, **options)

    assert features.read_boards(data, spy, known=data).inputs.shape == (20, 16 * 4)
    assert (len(seen[0]), len(seen[0].train)) == (16 * 16, 12 * 16)
    assert sorted(seen[0].train.labels + 1) == sorted(data.train.inputs.boards.ravel())


def test_new_boards_go_through_the_reader_that_was_trained(cache):
    data = sudoku(n_boards=20, block_size=2)
    ensemble = train(data, seeds=0, epochs=2)
    models = set(cache.glob("models/*.safetensors"))
    for again in (data.test, ensemble.data):
        assert np.allclose(ensemble.readout(data=again).probs, ensemble.readout().probs, atol=1e-5)
    other = sudoku(n_boards=30, block_size=2, font_style="printed", seed=1)
    assert ensemble.readout(data=other).probs.shape == (1, 6, 12)
    assert set(cache.glob("models/*.safetensors")) == models
    tabular = train(sudoku(n_boards=20, block_size=2, data_type="tabular"), seeds=0, epochs=1)
    with pytest.raises(ValueError, match="inputs, concepts and classes that were learnt"):
        tabular.readout(data=other)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: robots(concepts={"tail": ["long"]}), "Valid: head_shape"),
        (lambda: robots(concepts={"head_shape": ["oval", "round"]}), "Valid: square, round"),
        (lambda: robots(concept_preset="feet"), "Valid: ground_truth"),
        (lambda: robots(data_type="text", image_size="small"), "does not apply"),
        (lambda: sudoku(valid_board_ratio=1.5), "from 0 to 1"),
        (lambda: sudoku(font_style="gothic"), "Valid: "),
    ],
)
def test_bad_options_list_what_is_valid(make, message):
    with pytest.raises(ValueError, match=message):
        make()
