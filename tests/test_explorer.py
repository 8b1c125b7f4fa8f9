"""The widgets, in real JupyterLab in a real browser."""

import json
import os
import shutil
import subprocess
import time

import nbformat
import pandas as pd
import pytest
from conftest import BIN
from playwright.sync_api import expect, sync_playwright

CELL = """from cbm_sanity import decompose_uncertainty
from cbm_sanity.checks import explorer
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.data import shapes
explorer(decompose_uncertainty(simulate(n=60)), inputs=shapes(n_test=60).test.inputs)"""


BROWSER = """from cbm_sanity.data import shapes
shapes(n_train=40, n_val=10, n_test=15).explore()"""

ANNOTATOR = """from cbm_sanity.checks import annotate
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.data import shapes
annotate(simulate(n=60), "sheet.csv", inputs=shapes(n_test=60).test.inputs, n_answers=40)"""

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    "The address of a notebook with the widgets, on a JupyterLab of our own."
    tmp_path = tmp_path_factory.mktemp("lab")
    cells = [nbformat.v4.new_code_cell(code) for code in (CELL, BROWSER, ANNOTATOR)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=kernel)
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    folders = {
        f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")
    }
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--IdentityProvider.token=test",
    ]
    server = subprocess.Popen(
        [BIN / "jupyter-lab", *flags, *offline], cwd=tmp_path, env=os.environ | folders
    )
    try:
        for _ in range(600):
            if (files := list(tmp_path.glob("RUNTIME/jpserver-*.json"))) and files[
                0
            ].stat().st_size:
                break
            time.sleep(0.1)
        yield json.loads(files[0].read_text())["url"] + "lab/tree/explore.ipynb?token=test"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def page(lab):
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1800})
        page.goto(lab)
        yield page


def run_cell(page, index):
    expect(page.get_by_text("| Idle")).to_be_visible()
    cell = page.locator(".jp-Cell").nth(index)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell


def test_stepping_through_examples_and_concepts(page, tmp_path):
    cell = run_cell(page, 0)
    sentence, figure = cell.locator(".widget-html-content"), cell.locator("img.widget-image")
    expect(sentence).to_contain_text("On example")
    first, picture = sentence.inner_text(), figure.get_attribute("src")
    cell.get_by_role("button", name="Next", exact=True).click()
    expect(sentence).not_to_contain_text(first.split(",")[0] + ",")
    expect(figure).not_to_have_attribute("src", picture)
    (last,) = cell.locator(".widget-dropdown select").select_option(index=7)
    expect(sentence).to_contain_text(last)
    page.screenshot(path=tmp_path / "explorer.png")
    cell.get_by_role("button", name="Previous", exact=True).click()
    expect(sentence).to_have_text(first)
    assert figure.evaluate("image => image.naturalWidth") > 500


def test_browsing_a_data_set(page, tmp_path):
    cell = run_cell(page, 1)
    cards = cell.locator(".widget-html-content")
    expect(cards).to_contain_text("65 examples")
    expect(cell.get_by_label("Class")).to_have_value("any")
    cell.get_by_label("Split").select_option("test")
    expect(cards).to_contain_text("15 examples")
    expect(cards.locator("img")).to_have_count(12)
    assert cards.locator("img").first.evaluate("image => image.naturalWidth") > 0
    page.screenshot(path=tmp_path / "browser.png")
    cell.get_by_label("Page").fill("2")
    page.keyboard.press("Enter")
    expect(cards.locator("img")).to_have_count(3)


def test_annotating_by_keys_and_buttons(page, tmp_path, tmp_path_factory):
    cell = run_cell(page, 2)
    expect(cell.get_by_text("0 of")).to_be_visible()
    assert cell.get_by_alt_text("The example").bounding_box()["height"] == 400
    cell.get_by_role("button", name="Yes (y)").click()
    expect(cell.get_by_placeholder("Click here")).to_be_focused()
    page.keyboard.type("n?yu", delay=100)
    expect(cell.get_by_text("3 of")).to_be_visible()
    page.keyboard.type("yy")
    expect(cell.get_by_text("5 of")).to_be_visible()
    cell.screenshot(path=tmp_path / "annotator.png")
    (sheet,) = tmp_path_factory.getbasetemp().glob("lab0/sheet.csv")
    assert pd.read_csv(sheet)["answer"][:5].tolist() == ["yes", "no", "?", "yes", "yes"]
    run_cell(page, 2)
    expect(cell.get_by_placeholder("Click here")).to_have_value("")
    expect(cell.get_by_text("5 of")).to_be_visible()
