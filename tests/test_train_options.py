"""`train`'s docstring lists the options that it takes, with the defaults that it uses."""

import ast
import inspect
import re
from dataclasses import fields

import pytest
import torch

from cbm_sanity.data import cub, digit_sums, robots, sudoku
from cbm_sanity.families.registry import FAMILIES
from cbm_sanity.models.architecture import BUILT_IN
from cbm_sanity.models.recipe import REGIME_OPTIONS
from cbm_sanity.site.reference import explained
from cbm_sanity.training import Architecture, Recipe, train
from cbm_sanity.training.options import PRESETS, resolve_options

OPTIONS, ARGUMENTS = explained(train, "other_param"), explained(train, "param")
DEFAULTS = dict(re.findall(r"^(\w+) : .*, default (.*)$", inspect.getdoc(train), re.MULTILINE))
NOT_CONSTANT = re.compile(r"by \w+|epochs / 4")


def settings(text):
    "Each `name=value` of a text."
    return {name: ast.literal_eval(value) for name, value in re.findall(r"`(\w+)=(.*?)`", text)}


def test_the_list_is_what_train_accepts(tiny):
    candidates = {field.name for field in fields(Architecture) + fields(Recipe)} | set(OPTIONS)
    candidates |= {name for family in FAMILIES.values() for name in family.options}
    accepted = set()
    for family in FAMILIES:
        for name in candidates:
            # Names are checked before values, so this trains nothing.
            with pytest.raises(ValueError, match=r"Unknown training option|epochs must") as refusal:
                train(tiny, **{name: None, "family": family, "epochs": 0})
            if "epochs must" in str(refusal.value):
                accepted.add(name)
    assert accepted == set(OPTIONS) == set(DEFAULTS)
    assert candidates - accepted == {"family_options"}


def resolved(data, **options):
    architecture, recipe = resolve_options(data, options, None, torch.device("cpu"))
    return vars(architecture) | vars(recipe) | dict(architecture.family_options or {})


@pytest.mark.parametrize("name", [n for n in DEFAULTS if not NOT_CONSTANT.fullmatch(DEFAULTS[n])])
def test_a_stated_default_is_the_one_used(name, tiny):
    "It is that of the first setting in which the option has a value. Off is stored as None."
    trials = [{}, {"backbone": "resnet18"}]
    trials += [{"regime": regime} for regime in ("reliability", "anchored")]
    trials += [{"family": family} for family in FAMILIES]
    values = [resolved(tiny, **trial).get(name) for trial in trials]
    used = next((value for value in values if value is not None), None)
    assert (used or None) == (ast.literal_eval(DEFAULTS[name]) or None)


def test_the_learning_rates_that_depend_on_the_network(tiny):
    trials = [{}, {"backbone": "mlp"}, {"backbone": "resnet18"}]
    trials += [
        {"backbone": "resnet18", "frozen": False},
        {"regime": "sequential", "threshold": True},
    ]
    for name in ("lr", "head_lr"):
        stated = set(map(float, re.findall(r"0\.\d+", OPTIONS[name].description)))
        assert stated == {resolved(tiny, **trial)[name] for trial in trials}


def test_every_choice_is_named():
    for option, choices in {
        "family": FAMILIES,
        "regime": REGIME_OPTIONS,
        "backbone": BUILT_IN,
    }.items():
        assert set(choices) <= set(re.findall(r"`(\w+)`", OPTIONS[option].description))


def test_the_preset_is_spelt_out():
    assert {"paper": settings(ARGUMENTS["preset"].description)} == PRESETS


def stated_for(data_set):
    (line,) = re.findall(rf"- `{data_set}`.*", ARGUMENTS["data"].description)
    return settings(line)


def test_the_defaults_that_data_sets_bring():
    assert sudoku(data_type="tabular", n_boards=10).defaults == stated_for("sudoku")
    assert robots(data_type="text").defaults == stated_for("robots")
    assert digit_sums(n_train=1, n_val=1, n_test=1).defaults == {"cbm": stated_for("digit_sums")}


def test_the_default_that_cub_brings(real_data):
    assert cub(real_data / "cub30").defaults == {"anchored": stated_for("cub")}
