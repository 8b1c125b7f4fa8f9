"""The records as the site publishes them, and the tables that link to them."""

import base64
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from check_site import problems
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from cbm_sanity import read_records
from cbm_sanity.experiments.record import RECORD_TYPE
from cbm_sanity.families.registry import FAMILIES
from cbm_sanity.site import results
from cbm_sanity.site.records import (
    GROUPS,
    index_page,
    publish_records,
    record_address,
    trim_records,
)

ODD_NAME = '<script src="https://example.org/x.js"></script> ![a](https://example.org/a.png)'


def shown(data):
    return new_output("display_data", data)


def figure():
    file = io.BytesIO()
    Image.new("RGBA", (40, 30), "red").save(file, "PNG")
    return shown({"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": "Figure"})


def write_record(path, family="cbm", regime="joint", name="beak"):
    record = {
        "version": 1,
        "notebook": "05_swap",
        "parameters": {"family": family, "regime": regime, "lam": 1.0},
        "settings": {"lam": 1.0, "backbone": name},
        "figures": {"drop": 0.25, "seconds": 12.345, name: 1},
    }
    warning = new_output("stream", name="stderr", text="/home/me/a.py: UserWarning: few rows")
    cells = [
        new_markdown_cell("# Prose"),
        new_code_cell("#| export\ndef test(): ...", outputs=[figure()]),
        new_code_cell("lam = 0.1", metadata={"tags": ["parameters"]}),
        new_code_cell(f"# Parameters\nname = {name!r}", metadata={"tags": ["injected-parameters"]}),
        new_code_cell(
            '#| fig-alt: "A "swap" matrix."\nplot()',
            outputs=[warning, figure(), shown({"text/markdown": f"| a |\n|--|\n| {name} |"})],
            metadata={"papermill": {"duration": 3}},
        ),
        new_code_cell("print(name)", outputs=[new_output("stream", name="stdout", text=name)]),
        new_code_cell("record()", outputs=[shown({RECORD_TYPE: record, "text/plain": "Recorded"})]),
    ]
    kernel = {"name": "python3", "display_name": "Python 3"}
    metadata = {"kernelspec": kernel, "papermill": {"input_path": "/home/me/in.ipynb"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=cells, metadata=metadata), path)
    return path


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site"
    folder.mkdir()
    for name in (
        "index",
        "05_swap",
        "reference/index",
        "records/index",
        "architecture",
        "changelog",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.html").write_text('<p id="a"></p><p id="my-runs"></p>')
    return folder


def test_a_record_can_be_read_and_downloaded(tmp_path, site):
    path = write_record(tmp_path / "records" / "my runs" / "05_swap__a=1,2__b=x+y.ipynb")
    publish_records(tmp_path / "records", site)
    address = record_address(path)
    page = (site / "records" / f"{address}.html").read_text("utf-8")
    assert not list(problems(site))
    assert f'href="{address}.html"' in index_page(tmp_path / "records")
    assert (site / "records" / f"{address}.ipynb").read_bytes() == path.read_bytes()
    assert 'href="../../05_swap.html"' in page and "<td>beak</td>" in page
    assert re.findall(r'<img [^>]* alt="(.*?)">', page) == ["A &#34;swap&#34; matrix."]
    assert "<td>0.25</td>" in page and "12.345" not in page and "/home/me" not in page


def test_names_from_data_stay_text(tmp_path, site):
    path = write_record(tmp_path / "records" / "a" / "run.ipynb", name=ODD_NAME)
    publish_records(tmp_path / "records", site)
    assert not list(problems(site))
    own = (site / "records" / f"{record_address(path)}.html").read_text("utf-8")
    for page in (own, index_page(tmp_path / "records")):
        assert "<script" not in page and "&lt;script" in page


def test_addresses_are_safe_and_distinct():
    names = ["a=1,2", "a=1.2", "a=1+2", "λ #?%", "x" * 200 + "1", "x" * 200 + "2"]
    addresses = {record_address(f"my runs/{name}.ipynb") for name in names}
    assert len(addresses) == len(names)
    assert all(re.fullmatch(r"my-runs/[\w-]{8,81}", address, re.ASCII) for address in addresses)


def test_missing_and_unfinished_records_are_refused(tmp_path, site):
    with pytest.raises(FileNotFoundError, match="no records"):
        publish_records(tmp_path / "nowhere", site)
    (tmp_path / "records" / "a").mkdir(parents=True)
    nbformat.write(new_notebook(), tmp_path / "records" / "a" / "run.failed.ipynb")
    with pytest.raises(ValueError, match="did not run to its end"):
        publish_records(tmp_path / "records", site)


def test_trimming_keeps_the_figures_of_the_run(tmp_path):
    path = write_record(tmp_path / "run.ipynb")
    trim_records(tmp_path)
    text = path.read_text("utf-8")
    nbformat.validate(json.loads(text))
    assert text.count("image/png") == 1 and "/home/me" not in text and "Prose" not in text
    assert read_records(path)["drop"].tolist() == [0.25]
    trim_records(tmp_path)
    assert path.read_text("utf-8") == text


def test_a_new_family_has_its_own_name_and_place(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RECORDS", tmp_path)
    write_record(tmp_path / "a" / "1.ipynb", family="new")
    write_record(tmp_path / "a" / "2.ipynb", family="cem")
    write_record(tmp_path / "a" / "3.ipynb", regime="anchored")
    write_record(tmp_path / "a" / "4.ipynb")
    with pytest.raises(ValueError, match="'new', which is not in FAMILIES"):
        results.recorded("a")
    monkeypatch.setitem(FAMILIES, "new", replace(FAMILIES["cem"], title="NewCBM"))
    assert results.recorded("a")["model"].tolist() == ["joint", "anchored", "CEM", "NewCBM"]


def test_each_row_links_to_its_own_records(monkeypatch):
    texts = []
    monkeypatch.setattr(results, "show", texts.append)
    paths = [f"a/{number}.ipynb" for number in range(5)]
    results.show_linked(pd.DataFrame({"x": list("abcd")}), [paths[0], [], paths[1:3], paths])
    links = [re.findall(r"\(\.\./records/(.*?)\)", row) for row in texts[0].splitlines()[2:]]
    pages = [f"{record_address(path)}.html" for path in paths]
    assert links == [pages[:1], [], pages[1:3], ["index.html#a"]]


def test_the_pages_of_results_link_only_to_published_records(site):
    publish_records(results.RECORDS, site)
    anchors = re.findall(r"\{#(\w+)\}", index_page(results.RECORDS))
    assert anchors == list(GROUPS)
    (site / "records/index.html").write_text("".join(f'<p id="{name}"></p>' for name in anchors))
    assert not list(problems(site))
    for page in Path(results.RECORDS.parent, "results").glob("*.ipynb"):
        for link in re.findall(r"\(\.\./(records/[\w/-]+\.html)", page.read_text("utf-8")):
            assert (site / link).is_file(), f"{page.name} is out of date. Run: make results"


def test_no_committed_record_can_hold_a_photograph():
    for row in results.recorded().itertuples():
        if row.dataset == "cub" and row.notebook in ("08_worked_example", "10_audit"):
            assert "image/png" not in Path(row.path).read_text("utf-8")
