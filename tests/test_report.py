import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from cbm_sanity import LinearHead, Readout, audit, compare
from cbm_sanity.checks.doses import simulated
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.data import ImageFiles
from cbm_sanity.experiments.parameters import PARAMETERS
from cbm_sanity.experiments.run import Experiment
from cbm_sanity.report.audit import render_report
from cbm_sanity.report.cases import worst_examples

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 720}
MARKUP = "<b id=mine>bold</b> & {{ 1 + 1 }}"
NAMES = [MARKUP, "翼の色", "لون الجناح", "W" * 150, "$x^2$"]
R = replace(simulate(n=600, k=5, flips=0.01), concept_names=NAMES)
WORST = next(iter(worst_examples(R)))


@pytest.fixture(scope="module")
def result():
    return audit(replace(R, notes=["Two rows were dropped."]))


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, tmp_path):
    "Open a report with no network. It may fetch nothing, raise nothing and not scroll sideways."
    context, troubles = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)

    def visit(write, viewport):
        write(path := tmp_path / "report.html")
        page = context.new_page()
        page.set_viewport_size(viewport)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda r: r.url == path.as_uri() or troubles.append(r.url))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("#mine").count() == 0
        return page

    yield visit
    context.close()
    assert troubles == []


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_the_audits_report(result, visit, viewport):
    texts = [f"Review {row}: {MARKUP}" for row in range(600)]
    page = visit(lambda p: result.to_html(p, data="鳥", method=MARKUP, inputs=texts), viewport)
    assert page.inner_text("h1").startswith(f"{MARKUP} on 鳥")
    answers = page.locator(".answer").all_inner_texts()
    assert len(answers) == 4
    for name in ("side_channel", "grounding", "concepts", "oracle"):
        section = page.inner_text(f"#check-{name}")
        assert re.search(r"\(\S+ to \S+\)", section) and result.checks[name].rule in section
    assert "Two rows were dropped." in page.inner_text("#caveats")
    assert sorted(page.locator("#concepts tbody th").all_inner_texts()) == sorted(NAMES)
    assert texts[WORST] in page.inner_text("#worst figure")
    assert page.locator("#doubted blockquote").count() > 0
    box = page.locator("#next").bounding_box()
    assert box["y"] + box["height"] <= viewport["height"]


def test_a_cheats_first_screen_on_a_phone(visit):
    page = visit(audit(simulated().readout("lookup")).to_html, PHONE)
    assert "cannot be taken at their word" in page.inner_text(".lead")
    assert "leakage accounts for" in page.inner_text("#finding")
    assert re.search(r"leakage: \d.*guessed: (1|0.9)", page.inner_text("#split"), re.DOTALL)
    box = page.locator("#split").bounding_box()
    assert box["y"] + box["height"] <= PHONE["height"]


@pytest.fixture(scope="module")
def half_dead():
    readout = simulate(n=600, k=20, models=1)
    noise = np.random.default_rng(0).random(readout.probs.shape)
    probs = np.where(np.arange(20) < 12, noise, readout.probs)
    names = [f"cell_size={k}" if k < 3 else f"shape_{k}" for k in range(20)]
    return audit(replace(readout, probs=probs, concept_names=names))


def test_pictures_open_by_click_and_by_keyboard(half_dead, visit):
    pictures = np.random.default_rng(0).random((600, 8, 8))
    page = visit(lambda path: half_dead.to_html(path, inputs=pictures), PHONE)
    dialog, button = page.get_by_role("dialog"), page.locator(".zoom").first
    button.click()
    assert dialog.locator("img").bounding_box()["width"] > 0.8 * PHONE["width"]
    assert "predicted" in dialog.inner_text()
    assert dialog.inner_text().count("annotated") == len(
        next(iter(worst_examples(half_dead.readout).values()))
    )
    dialog.locator("img").click()
    assert dialog.is_hidden()
    button.press("Enter")
    assert dialog.is_visible()
    page.keyboard.press("Escape")
    assert dialog.is_hidden() and button.evaluate("button => button === document.activeElement")


def test_no_list_is_cut_short_and_search_survives_back(half_dead, visit):
    page = visit(half_dead.to_html, PHONE)
    assert not re.search(r"and \d+ more", page.content())
    failed = half_dead.checks["concepts"].figures["failed"]
    assert len(failed) > 4 and all(name in page.inner_text("#check-concepts") for name in failed)
    assert not any(f"{name}:" in page.text_content("#doubted") for name in failed)
    page.get_by_role("searchbox").fill("fail")
    assert set(failed) <= set(page.locator("#concepts tbody th").all_inner_texts())
    page.get_by_role("searchbox").fill("cell size")
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_role("status")).to_have_text("3 of 20 shown")
    page.locator("#concepts").evaluate("table => table.parentNode.scrollLeft = 999")
    assert page.locator("#concepts tbody th").first.bounding_box()["x"] >= 0


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on PATH")
def test_the_first_printed_page_has_the_answers(result, visit, tmp_path):
    visit(result.to_html, DESKTOP).pdf(path=tmp_path / "report.pdf")
    first, *_ = subprocess.check_output(["pdftotext", "report.pdf", "-"], cwd=tmp_path).split(b"\f")
    assert b"at their word" in first and b"Do this next." in first


def test_sorting_and_searching_4700_concepts(visit):
    rng = np.random.default_rng(0)
    scores, weights = rng.normal(size=(60, 4700)), rng.normal(size=(2, 4700))
    weights[:, 1234] = [-9, 9]
    names, labels = [f"word {k}" for k in range(4700)], (scores @ weights.T).argmax(axis=1)
    head = LinearHead(weights, [0, 0])
    wide = Readout(scores, head, labels=labels, scale="score", concept_names=names)
    page = visit(audit(wide).to_html, PHONE)
    assert "inconclusive" in page.inner_text("h1") and "untestable" not in page.inner_text("body")
    rows = page.locator("#concepts tbody th")
    assert rows.count() == 50
    page.get_by_role("button", name="Share of the decisions").dblclick()
    assert rows.first.inner_text() == "word 1234"
    page.get_by_role("searchbox").fill("WORD 4699")
    assert rows.all_inner_texts() == ["word 4699"]
    assert page.get_by_role("status").inner_text() == "1 of 4700 shown"
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Show all").click()
    assert rows.count() == 4700


@pytest.mark.parametrize("viewport", [{"width": 768, "height": 1024}, PHONE])
def test_the_comparisons_report(visit, viewport):
    settings = {name: {"lam": 10.0**-k} for k, name in enumerate(NAMES)}
    found = compare(dict.fromkeys(NAMES, R), figures="accuracy,swap", settings=settings, data="鳥")
    page = visit(found.to_html, viewport)
    assert page.locator("#values thead th:not(:first-child)").all_inner_texts() == NAMES
    assert page.locator("#values .status").all_inner_texts() == ["pass"] * 5
    if viewport != PHONE:
        assert page.locator(".wide").first.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.locator("#accuracy .row").count() == 5 + 10
    assert page.locator(".curves img").count() == 2


def test_pictures_are_shown_under_their_files_names(result, tmp_path):
    paths = [tmp_path / f"cell{row}.png" for row in range(600)]
    for path in paths:
        Image.new("L", (2, 2)).save(path)
    page = render_report(result, inputs=ImageFiles(paths))
    assert f'alt="The example cell{WORST}.png" src="data:image/jpeg' in page
    assert "data:image/jpeg" in render_report(result, inputs=np.zeros((600, 3, 8, 8)))
    for wrong, message in [(paths[:5], "600 examples"), (paths, "ImageFiles")]:
        with pytest.raises(ValueError, match=message):
            render_report(result, inputs=wrong)


def test_an_experiments_report_has_its_pictures(tmp_path):
    given = dict.fromkeys(PARAMETERS) | {"dataset": "shapes", "family": "cbm", "device": "cpu"}
    given |= {"seeds": 0, "epochs": 1, "data_options": "n_train=64, n_val=32, n_test=40, size=16"}
    with pytest.raises(ValueError, match="a folder that exists"):
        Experiment("10_audit", given | {"report": str(tmp_path / "no/a.html")})
    experiment = Experiment("10_audit", given | {"report": str(tmp_path / "a.html")})
    experiment.report(audit(experiment.readout))
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "joint cbm at λ = 1" in page and page.count("data:image/jpeg") >= 8
