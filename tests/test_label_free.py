import json
import string
import sys

import numpy as np
import pytest
import torch

from cbm_sanity.data import published_robot_texts, shapes
from cbm_sanity.data.descriptions import read_descriptions
from cbm_sanity.experiments import compare_regimes
from cbm_sanity.training import train_label_free


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    "The folder of a tiny CLIP with random weights."
    import transformers as hf

    folder = tmp_path_factory.mktemp("clip")
    letters = [*string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase)]
    vocabulary = {t: i for i, t in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    pictures = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    hf.CLIPProcessor(pictures, hf.CLIPTokenizer.from_pretrained(folder)).save_pretrained(folder)
    small = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    words = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    vision = small | {"image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    hf.CLIPModel(
        hf.CLIPConfig(text_config=small | words, vision_config=vision, projection_dim=16)
    ).save_pretrained(folder)
    return str(folder)


def test_pictures_through_clip_keep_their_real_truth(clip, tiny):
    listed = [{"text": "a red thing", "key": "color_red"}, "a big thing", "something round"]
    models = train_label_free(tiny, listed, encoder=clip, seeds="0,1")
    readout = models.readout()
    assert readout.probs.shape == (2, 32, 3) and readout.concept_names[1] == "a big thing"
    assert np.array_equal(readout.concepts[:, 0], tiny.test.concepts[:, 3])
    assert np.isnan(readout.concepts[:, 1:]).all()
    assert np.corrcoef(readout.probs[:, :, 0])[0, 1] > 0.8  # both seeds follow the same scores
    with pytest.raises(ValueError, match="Lower min_similarity"):
        train_label_free(tiny, listed, encoder=clip, seeds=0, min_similarity=1)


def test_the_custom_regime_from_a_file_to_the_llm(clip, tiny, tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"text": "red"}\n{"text": "round"}\n')
    program = tmp_path / "fake_codex"
    reply = "[dict(red=1, round=0) for word in sys.argv if word.startswith('--image')]"
    program.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps({reply}))")
    program.chmod(0o755)
    curves = compare_regimes(
        tiny,
        "custom",
        budgets="max",
        strategy="random",
        descriptions=tmp_path / "mine.jsonl",
        encoder=clip,
        llm_options={"provider": "codex_exec", "executable": str(program)},
        train_options={"seeds": 0},
    )
    assert curves["asked"].tolist() == [0, 64] and not curves["unanswered"].any()


def test_texts_through_the_sentence_encoder():
    data = published_robot_texts(template_complexity="medium").take(slice(500))
    readout = train_label_free(data, "machine", seeds=0).readout()
    k = readout.concept_names.index("a robot with antennae")
    assert np.array_equal(readout.concepts[:, k], data.test.to_dataframe()["has_antennae"])
    assert readout.accuracy(0, readout.probs[0]) > 0.8


@pytest.mark.parametrize(
    ("regimes", "options", "message"),
    [
        ("subjectiv", {}, "Did you mean 'subjective'"),
        ("custom", {}, "needs descriptions"),
        ("baseline", {"noise": 0.1}, "noise has no effect"),
        ("llm", {}, "about robots"),
        ("custom+expert", {"descriptions": ["red"]}, "no truth"),
    ],
)
def test_regimes_are_checked_before_training(tiny, cache, regimes, options, message):
    with pytest.raises(ValueError, match=message):
        compare_regimes(tiny, regimes, **options)
    assert not list(cache.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"text": "a"}\n{"text": b}', "line 2, is not JSON"),
        ('{"name": "a"}', "line 1, has no text"),
        ('{"text": "a", "key": "color_rde"}', "Did you mean 'color_red'"),
        ('"a"\n"a"', "repeated"),
        ("\n", "number of descriptions"),
    ],
)
def test_bad_description_files(tmp_path, text, message):
    (tmp_path / "mine.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_descriptions(tmp_path / "mine.jsonl", shapes(n_train=1, n_val=1, n_test=1))
