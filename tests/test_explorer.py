"""The explorer, in real JupyterLab in a real browser."""

import json
import os
import shutil
import subprocess
import time

import nbformat
import pytest
from conftest import BIN
from playwright.sync_api import expect, sync_playwright

CELL = """from cbm_sanity import decompose_uncertainty
from cbm_sanity.checks import explorer
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.data import shapes
explorer(decompose_uncertainty(simulate(n=60)), inputs=shapes(n_test=60).test.inputs)"""


@pytest.fixture
def lab(tmp_path):
    "The address of a notebook with the explorer, on a JupyterLab of our own."
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel)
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_stepping_through_examples_and_concepts(lab, tmp_path):
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(lab)
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        sentence, figure = page.locator(".widget-html-content"), page.locator("img.widget-image")
        expect(sentence).to_contain_text("On example")
        first, picture = sentence.inner_text(), figure.get_attribute("src")
        page.get_by_role("button", name="Next", exact=True).click()
        expect(sentence).not_to_contain_text(first.split(",")[0] + ",")
        expect(figure).not_to_have_attribute("src", picture)
        menu = page.locator(".widget-dropdown select")
        (last,) = menu.select_option(index=7)
        expect(sentence).to_contain_text(last)
        page.screenshot(path=tmp_path / "explorer.png")
        page.get_by_role("button", name="Previous", exact=True).click()
        expect(sentence).to_have_text(first)
        assert figure.evaluate("image => image.naturalWidth") > 500
