"""Tables of predictions, read against the truth."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from safetensors.numpy import save_file
from scipy.special import logit, softmax
from typer.testing import CliRunner

from cbm_sanity import Readout
from cbm_sanity.checks.verdict.rules import RULES
from cbm_sanity.cli import main as cli
from cbm_sanity.cli.audit import read_inputs
from cbm_sanity.data import table
from cbm_sanity.readout.from_tables import read_predictions

pytestmark = pytest.mark.filterwarnings("ignore::cbm_sanity.tables.TableWarning")
N, NAMES = 120, ["lid", "foot", "spout"]
RNG = np.random.default_rng(0)
C = RNG.integers(0, 2, (N, 3))
P = (0.1 + 0.8 * C + RNG.uniform(-0.09, 0.09, C.shape)).round(4)
Y = C[:, 0] + 2 * C[:, 1]
W, B = np.array([[-1, -1, 0], [1, -1, 0], [-1, 1, 0], [1, 1, 0.0]]), np.array([1, 0, 0, -1.0])
TRUTH, PRED = pd.DataFrame(C, columns=NAMES).assign(label=Y), pd.DataFrame(P, columns=NAMES)
IDS, ORDER = np.array([f"img{7 * n}" for n in range(N)]), RNG.permutation(N)


@pytest.fixture
def read(tmp_path):
    def read(pred=PRED, truth=TRUTH, *, index=False, **options):
        pred.to_csv(tmp_path / "p.csv", index=index)
        truth.to_csv(tmp_path / "t.csv", index=index)
        return read_predictions([tmp_path / "p.csv"], tmp_path / "t.csv", **options)

    return read


def is_right(readout, rows=slice(None)):
    found = (readout.probs[0], readout.concepts, readout.labels)
    return all(map(np.array_equal, found, (P[rows], C[rows], Y[rows])))


def says(readout, pattern):
    return re.search(pattern, " ".join(readout.notes)) is not None


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        ({"image_id": IDS}, {"ImageID": IDS}),
        ({"photo": IDS}, {"specimen": IDS}),
        ({"file": [f"val/{name.upper()}.jpg" for name in IDS]}, {"name": IDS}),
        ({"idx": np.arange(N) * 3.0}, {"case": np.arange(N) * 3}),
        ({"text": [f"a pot, {name}" for name in IDS]}, {"review": [f"a pot, {n}" for n in IDS]}),
        ({"id": np.argsort(ORDER), "key": IDS}, {"id": np.arange(N), "key": IDS}),
    ],
)
@pytest.mark.parametrize("index", [False, True])
def test_ids_are_found_by_what_they_are(read, own, theirs, index):
    shuffled = PRED.assign(**own).iloc[ORDER].reset_index(drop=True)
    assert is_right(read(shuffled, TRUTH.assign(**theirs), index=index))


@pytest.mark.parametrize(
    ("pred", "truth", "message"),
    [
        (PRED.assign(label=Y).iloc[ORDER], TRUTH, "different orders"),
        (PRED.assign(target=np.array([*"abcd"])[Y]).iloc[ORDER], TRUTH, "different orders"),
        (PRED.assign(id=range(N)), TRUTH.assign(id=range(1, N + 1)), "start from 0 .* from 1"),
        (PRED.assign(a=IDS), TRUTH.assign(b=np.char.add("x", IDS)), "mostly not those"),
        (PRED.assign(a=IDS), TRUTH.assign(a=IDS, b=IDS[ORDER]), "different ways"),
        (PRED.assign(item_id=ORDER // 4), TRUTH.assign(item_id=np.arange(N) // 4), "repeated"),
        (PRED.assign(id=IDS)[:50], TRUTH.assign(id=IDS), "70 of the 120 rows.*is most"),
        (PRED.assign(id=IDS), TRUTH.assign(id=IDS)[:50], "70 of the 120 rows.*is most"),
        (PRED[["lid"]], TRUTH, "foot, spout. That is most"),
        (PRED, TRUTH[["lid", "label"]], "foot, spout. That is most"),
        (PRED.rename(columns={"lid": "s>5"}), TRUTH.rename(columns={"lid": "s<5"}), "them alike"),
        (PRED, TRUTH.assign(lid=Y % 3 - 1), "doubtful code"),
        (PRED, TRUTH.assign(lid=Y), "ordinal or continuous"),
        (PRED, TRUTH.assign(lid=np.where(C[:, 0], "on", "off")), "Predict each category"),
        (pd.DataFrame(P[:, :2]), TRUTH, "2 columns without names"),
    ],
)
def test_doubts_are_asked_about(read, pred, truth, message):
    with pytest.raises(ValueError, match=message):
        read(pred, truth)


def test_the_options_that_settle_them(read):
    assert is_right(read(PRED.assign(label=Y[ORDER]), id_column="none"))
    assert is_right(read(PRED.assign(a=IDS), TRUTH.assign(a=IDS, b=IDS[ORDER]), id_column="a"))
    assert read(PRED[["lid"]], allow_unmatched=True).concept_names == ("lid",)
    assert read(concept_columns="foot").concept_names == ("foot",)
    words = TRUTH.assign(lid=np.where(C[:, 0], "on", "off"))
    assert is_right(read(PRED, words, present="on", absent="off"))
    graded = read(PRED, TRUTH.assign(lid=Y), graded="lid")
    assert graded.graded == ("lid",) and (graded.concepts[:, 0] == Y).all()
    assert read(PRED, TRUTH.assign(lid=Y), scale="score").graded == ("lid",)


@pytest.mark.parametrize("name", ["label", "y_pred"])
def test_a_label_among_the_predictions_is_evidence_for_the_order(read, name):
    guesses = {name: np.where(np.arange(N) % 10, Y, 0)}
    assert is_right(read(PRED.assign(**guesses)))
    at_chance = pd.DataFrame(P[ORDER], columns=NAMES)
    assert (read(at_chance.assign(**guesses)).probs[0] == P[ORDER]).all()
    with pytest.raises(ValueError, match=r'at chance.*id_column="none"'):
        read(at_chance)


def test_the_truth_may_be_the_training_table(read, tmp_path):
    shape, split = np.array(["oval", "star", "ring"])[Y % 3], np.resize(["test", *["train"] * 3], N)
    truth = (2 * TRUTH[NAMES] - 1).assign(shape=shape, size=P[:, 0], id=IDS, split=split, label=Y)
    truth.to_csv(tmp_path / "t.csv", index=False)
    data = table(tmp_path / "t.csv").test
    pred = pd.DataFrame(0.1 + 0.8 * data.concepts, columns=data.concept_names).assign(id=IDS[::4])
    readout = read(pred.iloc[::-1, ::-1], truth)
    assert readout.concept_names == data.concept_names and readout.exclusive == data.exclusive
    assert (readout.concepts == data.concepts).all() and (readout.labels == data.labels).all()
    assert ((readout.probs[0] > 0.5) == data.concepts).all()
    assert says(readout, "the 30 where split is test")


def test_categories_that_do_not_occur_or_look_missing(read):
    truth = TRUTH.assign(glaze=np.where(C[:, 0], "matt", "gloss"))
    pred = PRED.assign(**{"glaze::matt": P[:, 0], "glaze::gloss": 1 - P[:, 0], "glaze::raw": 0.01})
    readout = read(pred, truth)
    assert not readout.concepts[:, readout.concept_names.index("glaze=raw")].any()
    with pytest.raises(ValueError, match="Name them alike"):
        read(pred.drop(columns="glaze::matt"), truth)
    truth.loc[:5, "glaze"] = "unknown"
    with pytest.raises(ValueError, match='keep="unknown"'):
        read(pred.assign(**{"glaze=unknown": 0.2}), truth)


def test_rows_without_a_label_or_a_partner_are_left_out(read):
    truth = TRUTH.assign(id=IDS, label=np.where(np.arange(N) == 1, -1, Y))
    readout = read(PRED.assign(id=IDS)[1:], truth, missing="label:-1")
    assert is_right(readout, slice(2, None)) and readout.example_names[0] == IDS[2]
    assert says(readout, "lacks the ids img0, so 1 of the 120") and says(readout, "1 of 119 rows")


def test_groups(read):
    items = [f"i{n // 4}" for n in range(N)]
    assert read(PRED, TRUTH.assign(pot=items), group_column="pot").groups.tolist() == items
    found = read(PRED.assign(item_id=items), TRUTH.assign(item_id=items))
    assert found.groups.tolist() == items and says(found, "Ids repeat") and is_right(found)


def test_a_truth_of_labels_alone(read):
    readout = read(PRED, TRUTH[["label"]])
    assert readout.concept_names == tuple(NAMES) and np.isnan(readout.concepts).all()


def test_formats(tmp_path):
    def path(name):
        return tmp_path / name

    for name, rows in {"p": PRED, "t": TRUTH}.items():
        rows.to_parquet(path(f"{name}.parquet"))
        rows.to_json(path(f"{name}.jsonl"), orient="records", lines=True)
        rows.to_csv(path(f"{name}.csv.gz"))
    for name, values in {"p": P, "c": C, "y": Y}.items():
        np.save(path(f"{name}.npy"), values)
    np.savez(path("p.npz"), probs=P[ORDER], ids=IDS[ORDER], concept_names=NAMES)
    np.savez(path("t.npz"), concepts=C, labels=Y, ids=IDS, class_names=[*"abcd"])
    for pred in ("p.parquet", "p.jsonl", "p.csv.gz", "p.npy"):
        for truth in ("t.parquet", "t.jsonl", "t.csv.gz", "t.npz"):
            assert is_right(read_predictions([path(pred)], path(truth)))
    both = read_predictions([path("p.npz")], path("t.npz"))
    assert is_right(both) and both.class_names == (*"abcd",) and both.concept_names == (*NAMES,)
    assert is_right(read_predictions([path("p.npy")], path("c.npy"), labels=path("y.npy")))
    np.save(path("objects.npy"), P.astype(object))
    with pytest.raises(ValueError, match=r"pickle.*numpy\.save"):
        read_predictions([path("objects.npy")], path("t.npz"))


@pytest.mark.parametrize("name", ["h.npz", "t.npz", "h.safetensors", "h.csv"])
def test_a_heads_weights(read, tmp_path, name):
    classes, path = np.array(["pot", "cup", "jug", "bowl"]), tmp_path / name
    truth = TRUTH.assign(label=classes[Y]) if name == "h.csv" else TRUTH
    writers = {
        "h.npz": lambda: np.savez(path, W=W[:, ::-1], b=B),
        "t.npz": lambda: np.savez(path, coef_=W.T[::-1], intercept_=B),
        "h.safetensors": lambda: save_file({"fc.weight": W[:, ::-1].copy(), "fc.bias": B}, path),
        "h.csv": lambda: pd.DataFrame(W, classes, NAMES).assign(bias=B).to_csv(path),
    }
    writers[name]()
    readout = read(PRED[NAMES[::-1]], truth.drop(columns="foot"), heads=[path])
    assert readout.concept_names == ("lid", "spout", "foot") and says(readout, "without annot")
    assert readout.accuracy(0, readout.probs[0]) == 1


def test_heads_and_the_order_of_classes(read, tmp_path):
    np.savez(path := tmp_path / "h.npz", weight=W, bias=B)
    for labels in (Y + 1, np.array([*"abcd"])[Y]):
        readout = read(PRED, TRUTH.assign(label=labels), heads=[path])
        assert readout.accuracy(0, P) == 1 and says(readout, "taken as the classes")
    assert read(PRED[Y != 1], TRUTH[Y != 1], heads=[path]).accuracy(0, P[Y != 1]) == 1
    with pytest.raises(ValueError, match="class_names="):
        read(PRED, TRUTH.assign(label=np.array([*"abcc"])[Y]), heads=[path])
    with pytest.raises(ValueError, match="2 heads for 1 models"):
        read(heads=[path, path])
    np.savez(path, **{"0.weight": W, "0.bias": B, "2.weight": W, "2.bias": B})
    with pytest.raises(ValueError, match=r"Readout\.save"):
        read(heads=[path])


def test_other_tasks(read, tmp_path):
    np.savez(path := tmp_path / "h.npz", coef_=[1.0, 2, 0], intercept_=0.5)
    readout = read(PRED, TRUTH.assign(label=Y + 0.5), task="regression", heads=[path])
    assert readout.accuracy(0, C) == 1
    np.savez(path, weight=np.eye(3)[:2], bias=[-0.5, -0.5], class_names=["is_b", "is_a"])
    truth = TRUTH.drop(columns="label").assign(is_a=C[:, 1] > 0, is_b=2 * C[:, 0] - 1)
    readout = read(PRED, truth, task="multilabel", label_column="is_*", heads=[path])
    assert readout.accuracy(0, P) == 1 and readout.class_names == ("is_b", "is_a")


@pytest.fixture
def run(tmp_path, monkeypatch):
    "The command in this process, on files in the working folder. It gives its status and JSON."
    monkeypatch.chdir(tmp_path)
    TRUTH.assign(id=IDS).to_csv("t.csv", index=False)
    PRED.assign(id=IDS).to_csv("p.csv", index=False)

    def run(words):
        done = CliRunner().invoke(cli.app, ["audit", *words.split(), "--json", "a.json"])
        if not isinstance(done.exception, SystemExit | None):
            raise done.exception
        return done.exit_code, json.loads((tmp_path / "a.json").read_text()), done.stdout

    return run


def test_what_is_left_out_is_in_the_result_the_json_and_the_report(run, tmp_path):
    PRED.drop(columns="spout").assign(id=IDS)[1:].to_csv("p.csv", index=False)
    status, found, printed = run("--predictions p.csv --truth t.csv --report a.html --strict")
    assert status == 1 and found["verdict"] in ("warn", "untestable")
    for text in (printed, " ".join(found["notes"]), (tmp_path / "a.html").read_text("utf-8")):
        assert "left out of the truth: spout" in text and "lacks the ids img0" in text


def test_logits_heads_and_a_reference(run):
    for seed in (0, 1):
        pd.DataFrame(logit(P) + seed / 9, IDS, NAMES).to_csv(f"p{seed}.csv")
        np.savez(f"h{seed}.npz", weight=W, bias=np.zeros(4))
    pd.DataFrame(logit(P), IDS, NAMES).iloc[ORDER, ::-1].to_csv("r.csv")
    status, found, _ = run(
        "--predictions p0.csv p1.csv --head h0.npz h1.npz --reference r.csv --truth t.csv "
        "--scale logit --annotation-error 0.02"
    )
    assert (status, found["checks"]["oracle"]["status"], found["stand_in_heads"]) == (
        0,
        "pass",
        False,
    )
    assert run("--predictions p.csv --truth t.csv --label-blind")[1]["label_blind"]
    assert found["reference"] and found["annotation_error"] == 0.02
    with pytest.raises(ValueError, match="--scale logit"):
        run("--predictions p0.csv --truth t.csv")


def test_plain_arrays_alone_and_flags_beside_a_readout(run):
    np.savez("all.npz", probs=[P, 1 - P], concepts=C, labels=Y)
    status, found, _ = run("all.npz")
    assert status == 1 and found["checks"]["concepts"]["status"] == "fail"
    Readout(P, concepts=C, labels=Y).save("r.npz")
    with pytest.raises(ValueError, match="--head, --scale goes with --predictions"):
        run("r.npz --scale logit --head h.npz")


def test_running_out_of_memory_exits_2(run, monkeypatch, capsys):
    def too_large(*args, **options):
        np.empty(2**60, np.uint8)

    monkeypatch.setattr(type(RULES["concepts"]), "run", too_large)
    monkeypatch.setattr("warnings.formatwarning", None)
    monkeypatch.setattr(
        "sys.argv", ["cbm-sanity", "audit", "--predictions", "p.csv", "--truth", "t.csv"]
    )
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2 and "out of memory" in capsys.readouterr().err


CLASSES = np.array(["bowl", "Jar", "jug", "pot"])
WORDS = TRUTH.assign(label=CLASSES[Y])
OUTPUTS = P @ W.T + B


@pytest.mark.parametrize("pattern", ["p_{}", "{}_prob", "P({})", "concept.{}", "pred_p_{}_mean"])
def test_scores_with_a_prefix_or_a_suffix_beside_those_of_the_classes(read, pattern):
    pred = PRED.join(pd.DataFrame(softmax(OUTPUTS, axis=1), columns=CLASSES))
    readout = read(pred.rename(columns=pattern.format), WORDS)
    assert readout.concept_names == tuple(NAMES) and (readout.probs[0] == P).all()


def test_names_in_the_truth_and_copies_of_it_among_the_scores(read):
    has = TRUTH.rename(columns={name: f"has_{name}" for name in NAMES})
    assert is_right(read(PRED.add_prefix("p_"), has))
    for copies in (TRUTH[NAMES], TRUTH[NAMES].add_prefix("true_")):
        both = PRED.add_prefix("p_").join(copies)
        with pytest.raises(ValueError, match=r"name the same concepts.*score_columns"):
            read(both)
        assert is_right(read(both, score_columns="p_*"))
    assert is_right(read(PRED.join((PRED / 9).add_suffix("_std"))))
    unnamed = TRUTH[NAMES].assign(c=P.tolist())
    with pytest.raises(ValueError, match="may copy the truth"):
        read(unnamed)
    assert is_right(read(unnamed, score_columns="c"))
    with pytest.raises(ValueError, match="match no concept"):
        read((1 - PRED).add_prefix("not_"))


def test_one_table_with_both_the_scores_and_the_truth(tmp_path):
    TRUTH.join(PRED.add_prefix("p_")).to_csv(path := tmp_path / "all.csv")
    with pytest.raises(ValueError, match="Tell them apart"):
        read_predictions([path], path)
    assert is_right(read_predictions([path], path, score_columns="p_*", concept_columns=NAMES))


@pytest.mark.parametrize("prefix", ["", "parts=", "p_"])
def test_findings_in_the_truth(read, prefix):
    parts = ["&".join(np.array(NAMES)[row > 0]) or "no" for row in C]
    readout = read(PRED.add_prefix(prefix), TRUTH[["label"]].assign(parts=parts))
    assert readout.concept_names == ("parts=foot", "parts=lid", "parts=spout")
    assert ((readout.probs[0] > 0.5) == readout.concepts).all() and not readout.exclusive


@pytest.mark.parametrize(
    "options", [{}, {"allow_unmatched": True}, {"concept_columns": "lid,foot,spout"}]
)
def test_no_option_goes_on_when_no_concept_matches(read, options):
    other = PRED.set_axis(["top", "base", "nose"], axis=1)
    with pytest.raises(ValueError, match=r'match no concept.*concept_columns="none"'):
        read(other, **options)
    assert np.isnan(read(other, concept_columns="none").concepts).all()


BY_CLASS = np.argsort(Y, kind="stable")
SHUFFLED_IN_CLASS = ORDER[np.argsort(Y[ORDER], kind="stable")]
HALF_SHUFFLED = np.r_[: N // 2, ORDER[ORDER >= N // 2]]


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (ORDER, np.arange(N)),
        (np.roll(np.arange(N), 1), np.arange(N)),
        (np.argsort(np.arange(N).astype(str)), np.arange(N)),
        (HALF_SHUFFLED, np.arange(N)),
        (SHUFFLED_IN_CLASS, BY_CLASS),
    ],
)
def test_a_match_by_order_needs_evidence(read, own, theirs):
    assert is_right(read(PRED.iloc[theirs], TRUTH.iloc[theirs]), theirs)
    with pytest.raises(ValueError, match=r'different orders.*id_column="none"'):
        read(PRED.iloc[own], TRUTH.iloc[theirs])


def test_a_match_by_row_numbers_or_without_annotations_needs_evidence(read):
    assert is_right(read(PRED, TRUTH.iloc[ORDER], index=True), ORDER)
    fresh = PRED.iloc[ORDER].reset_index(drop=True)
    with pytest.raises(ValueError, match=r'id_column="none".*id_column="\(row names\)"'):
        read(fresh, TRUTH.iloc[ORDER], index=True)
    assert is_right(read(fresh, TRUTH.iloc[ORDER], index=True, id_column="none"), ORDER)
    assert (
        read(fresh, TRUTH.iloc[ORDER], index=True, id_column="(row names)").labels == Y[ORDER]
    ).all()
    with pytest.raises(ValueError, match="different orders"):
        read(fresh, TRUTH[["label"]])


@pytest.mark.parametrize("names", [range(3), ["V1", "V2", "V3"]])
def test_columns_without_names_need_evidence(read, names):
    assert is_right(read(pd.DataFrame(P, columns=names)))
    swapped = pd.DataFrame(P[:, [1, 2, 0]], columns=names)
    with pytest.raises(ValueError, match="but in this one: foot, spout, lid"):
        read(swapped)
    readout = read(swapped, concept_columns="foot,spout,lid")
    assert ((readout.probs[0] > 0.5) == readout.concepts).all()


def test_files_without_a_header_and_folds(tmp_path):
    np.save(tmp_path / "p.npy", P)
    TRUTH.assign(file=IDS)[["file", "label", *NAMES]].to_csv(
        tmp_path / "t.txt", sep=" ", header=False, index=False
    )
    options = {"label_column": "1", "concept_columns": "2,3,4"}
    assert is_right(read_predictions([tmp_path / "p.npy"], tmp_path / "t.txt", **options))
    TRUTH.assign(id=IDS).to_csv(tmp_path / "t.csv")
    for fold in range(5):
        PRED.assign(id=IDS)[fold::5].to_csv(tmp_path / f"fold{fold}.csv", index=False)
    with pytest.raises(ValueError, match=r"folds of a cross-validation.*Join the folds"):
        read_predictions(sorted(tmp_path.glob("fold*")), tmp_path / "t.csv")


def test_a_head_in_bfloat16_or_under_any_names(read, tmp_path):
    halves = {"fc.weight": W, "fc.bias": B}
    save_file(
        {k: (v.astype("f4").view("u4") >> 16).astype("u2") for k, v in halves.items()},
        path := tmp_path / "h.safetensors",
    )
    raw = path.read_bytes()
    size = int.from_bytes(raw[:8], "little")
    header = raw[8 : 8 + size].replace(b"U16", b"BF16")
    path.write_bytes(len(header).to_bytes(8, "little") + header + raw[8 + size :])
    np.savez(tmp_path / "h.npz", W_g=W, b_g=B)
    for file in (path, tmp_path / "h.npz"):
        np.testing.assert_allclose(read(heads=[file]).logits(0, P), OUTPUTS, atol=1e-6)


def test_a_heads_classes_are_sorted_as_by_scikit_learn_and_checked(read, tmp_path):
    order, path = np.argsort(CLASSES), tmp_path / "h.npz"
    np.savez(path, weight=W[order], bias=B[order])
    assert read(PRED, WORDS, heads=[path]).accuracy(0, P) == 1
    np.savez(path, weight=W, bias=B)
    with pytest.raises(ValueError, match='class_names="bowl,Jar,jug,pot"'):
        read(PRED, WORDS, heads=[path])
    assert read(PRED, WORDS, heads=[path], class_names="bowl,Jar,jug,pot").accuracy(0, P) == 1
    assert read(PRED.assign(pred=CLASSES[Y]), WORDS, heads=[path]).accuracy(0, P) == 1


def test_a_head_must_give_the_files_own_predictions(read, tmp_path):
    np.savez(path := tmp_path / "h.npz", weight=W, bias=B)
    other = PRED.assign(predicted_label=np.where(C[:, 2], Y, 0))
    with pytest.raises(ValueError, match='prediction_column="none"'):
        read(other, heads=[path])
    assert is_right(read(other, heads=[path], prediction_column="none"))


def test_square_weights_that_are_transposed(read, tmp_path):
    weight = np.array([[0, 0, 1.0], [2, 0, 0], [-1, 3, -1]])
    truth = TRUTH.assign(label=(P @ weight.T).argmax(axis=1))
    np.save(path := tmp_path / "h.npy", weight)
    assert read(PRED, truth, heads=[path]).accuracy(0, P) == 1
    np.save(path, weight.T)
    with pytest.raises(ValueError, match="Save them transposed"):
        read(PRED, truth, heads=[path])


def test_probabilities_are_no_logits(read):
    with pytest.raises(ValueError, match='scale="probability"'):
        read(scale="logit")


def test_slices_and_merged_classes(read):
    truth = WORDS.assign(site=np.resize(["a", "b", ""], N), age=np.arange(N) / 3)
    readout = read(PRED, truth, merge="j*->vessel", drop="pot", slice_columns="site,age")
    kept = truth[Y != 3]
    assert readout.class_names == ("bowl", "vessel") and (readout.probs[0] == P[Y != 3]).all()
    assert readout.slices["label"].tolist() == kept["label"].tolist()
    assert readout.slices["age"].tolist() == kept["age"].tolist()
    assert readout.slices["site"].tolist() == [site or None for site in kept["site"]]


def test_the_commands_take_the_options_of_a_table():
    own = {
        "data_dir",
        "input_columns",
        "image_dir",
        "pixel_range",
        "split_column",
        "splits",
        "seed",
    }
    shared = set(inspect.signature(table).parameters) - own
    for name in ("audit", "edits"):
        assert shared <= {
            flag.name for flag in typer.main.get_command(cli.app).commands[name].params
        }


def test_the_flags_for_a_workbook_and_slices(run):
    with pd.ExcelWriter("t.xlsx") as book:
        TRUTH[:9].to_excel(book, sheet_name="draft")
        TRUTH.assign(id=IDS, site=C[:, 0]).to_excel(book, sheet_name="final")
    with pytest.raises(ValueError, match="--sheet draft"):
        run("--predictions p.csv --truth t.xlsx")
    _, found, _ = run("--predictions p.csv --truth t.xlsx --sheet final --slice-columns site")
    assert "its sheet final" in " ".join(found["notes"])
    assert "left out of the truth" not in " ".join(found["notes"])


EDITED = C ^ np.eye(3, dtype=int)[np.arange(N) % 2]


@pytest.fixture
def edits(run):
    "The edits command, for the files of `run` and an honest model on these rows of `EDITED`."

    def edits(rows, *flags, **columns):
        after = pd.DataFrame(EDITED, columns=NAMES).assign(**columns).iloc[rows]
        after.assign(label=0).iloc[:, ::-1].to_csv("t2.csv", index=False)
        after.assign(**(0.1 + 0.8 * after[NAMES])).to_csv("p2.csv", index=False)
        words = ["p.csv", "p2.csv", "--truth", "t.csv", "--truth", "t2.csv", "--json", "e.json"]
        done = CliRunner().invoke(cli.app, ["edits", *words, *flags])
        if not isinstance(done.exception, SystemExit | None):
            raise done.exception
        found = json.loads(Path("e.json").read_text())["concepts"]
        return {row["concept"]: row["edits"] for row in found if row["edits"]}

    return edits


@pytest.mark.parametrize(
    "columns",
    [
        {"id": IDS},
        {"id": np.char.add(IDS, "_edit")},
        {"id": [f"edits/cf-{name}.png" for name in IDS]},
        {"id": [f"e{n}" for n in range(N)], "source_id": IDS},
    ],
)
def test_edits_are_paired_by_their_ids(edits, columns):
    assert edits(ORDER, **columns) == {"lid": 60, "foot": 60}
    assert edits(np.arange(0, N, 2), **columns) == {"lid": 60}


def test_edits_without_ids_need_evidence(edits):
    others = [f"e{n}" for n in range(N)]
    assert edits(np.arange(N), id=others) == {"lid": 60, "foot": 60}
    with pytest.raises(ValueError, match="--original-column none"):
        edits(ORDER, id=others)
    assert sum(edits(ORDER, "--original-column", "none", id=others).values()) > N


def test_labels_in_a_file_of_their_own_must_be_borne_out(read, tmp_path):
    np.save(tmp_path / "y.npy", Y[ORDER])
    with pytest.raises(ValueError, match=r"y\.npy follow neither"):
        read(truth=TRUTH[NAMES], labels=tmp_path / "y.npy")
    np.save(tmp_path / "y.npy", Y)
    assert is_right(read(truth=TRUTH[NAMES], labels=tmp_path / "y.npy"))


def test_a_reports_pictures_are_found_by_their_ids(read, tmp_path):
    readout = read(PRED.assign(id=IDS), TRUTH.assign(id=IDS))
    paths = [tmp_path / f"class{label}" / f"{name}.png" for name, label in zip(IDS, Y, strict=True)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert list(read_inputs(tmp_path, readout).paths) == paths
    (tmp_path / "class0" / f"{IDS[0]}.jpg").touch()
    with pytest.raises(ValueError, match="no picture, or several, for the ids img0"):
        read_inputs(tmp_path, readout)
