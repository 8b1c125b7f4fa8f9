"A check that is registered, and nothing more, turns up wherever checks are reported."

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from cbm_sanity import audit, compare
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.checks.subject import Measurement
from cbm_sanity.checks.verdict.grade import Thresholds
from cbm_sanity.checks.verdict.rules import RULES, Rule, register
from cbm_sanity.checks.verdict.wording import Words
from cbm_sanity.cli.main import main
from cbm_sanity.common.estimates import mean_of

FIRM = simulate(n=300, k=5, models=2)
HEDGING = replace(FIRM, probs=0.3 + 0.4 * FIRM.probs)


def commitment(subject):
    is_firm = np.abs(subject.readout.probabilities - 0.5) > 0.25
    return Measurement({m: mean_of(is_firm[m].mean(axis=1)) for m in subject.models})


TOY = Rule(
    name="firmness_of_scores",
    question="detected",
    measure=commitment,
    thresholds=Thresholds(0.6, 0.5),
    words=Words(
        asks="Do the detectors commit themselves?",
        metric="firm scores",
        unit="%",
        meaning="the share of scores outside {0.25, …, 0.75}",
        finding="{effect} of the scores of {model} are firm.",
        fault="They hedge.",
        advice="Make up your mind.",
    ),
)


@pytest.fixture(autouse=True)
def registry_is_restored():
    with patch.dict(RULES):
        yield


def test_it_is_in_the_audit_its_json_and_its_report(tmp_path):
    assert audit(HEDGING).verdict != "fail"
    register(TOY)
    result = audit(HEDGING)
    assert result.verdict == "fail" and f"Failed: {TOY.name}." in result.sentence
    assert TOY.name in [label.get_text() for label in result.plot().get_yticklabels()]

    result.to_json(tmp_path / "audit.json")
    content = json.loads((tmp_path / "audit.json").read_text())
    assert content["checks"][TOY.name]["effect"]["value"] == 0
    assert content["thresholds"]["firmness_of_scores_fail"] == 0.5

    result.to_html(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert f'id="check-{TOY.name}"' in page and TOY.words.asks in page
    assert "0% (0% to 0%) of the scores" in page and "interval is under 50%" in page
    assert "<b>Do this next.</b> Make up your mind." in page


@pytest.mark.parametrize(
    ("flags", "status", "code"),
    [([], "fail", 1), (["--threshold", f"{TOY.name}_fail=0"], "warn", 0)],
)
def test_it_is_on_the_command_line(flags, status, code, tmp_path, monkeypatch, capsys):
    register(TOY)
    HEDGING.save(tmp_path / "readout.npz")
    monkeypatch.setattr("sys.argv", ["cbm-sanity", "audit", str(tmp_path / "readout.npz"), *flags])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert (stopped.value.code or 0) == code
    assert f"\n{TOY.name} {status} " in capsys.readouterr().out


def test_it_is_in_the_comparison_and_its_appendix(tmp_path):
    register(TOY)
    methods = {"firm": FIRM, "hedging": HEDGING}
    assert TOY.name in set(compare(methods).table["figure"])

    result = compare(methods, figures=TOY.name)
    assert "“firm” is better than “hedging” in firm scores." in result.findings
    result.to_appendix(tmp_path)
    for name in ("table.tex", "differences.tex", "report.html"):
        assert "firm scores (" in (tmp_path / name).read_text(encoding="utf-8")
    assert "the share of scores outside" in (tmp_path / "methods.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(("applies", "verdict"), [(False, "pass"), (True, "untestable")])
def test_only_a_check_that_applies_keeps_the_verdict_open(applies, verdict):
    register(replace(TOY, measure=lambda subject: Measurement(gap="one model", applies=applies)))
    result = audit(simulate(n=2000, k=5, models=1))
    assert result.verdict == verdict and (TOY.name in result.unanswered) == applies


def test_a_finished_result_does_not_change_with_the_registry(tmp_path):
    result = audit(FIRM)
    before = result.to_dict()
    register(TOY)
    del RULES["swap"]
    result.to_html(tmp_path / "audit.html")
    assert result.to_dict() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "swap"}, "There is a check called 'swap'"),
        ({"question": "detect"}, "detected"),
    ],
)
def test_a_clash_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        register(replace(TOY, **changes))
    assert TOY.name not in RULES
