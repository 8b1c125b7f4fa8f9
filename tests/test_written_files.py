"""Writing a file or a folder loses nothing of the user's."""

import csv
import io
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import matplotlib.font_manager  # noqa: F401, so that its cache is not made in a test's home
import pandas as pd
import pytest
from conftest import FIXTURES, cli

from cbm_sanity import Readout, audit, compare
from cbm_sanity.cli.collect import render
from cbm_sanity.common import files
from cbm_sanity.data import ImageFiles
from cbm_sanity.experiments.parameters import declaration

READOUT = Readout.load(FIXTURES / "audit_v1_input.npz")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def comparison():
    return compare({"a": READOUT, "b": READOUT.take(slice(None))}, figures="accuracy")


@pytest.fixture(scope="module")
def writers(comparison):
    result = audit(READOUT)
    return [READOUT.save, result.to_html, result.to_json, comparison.to_html, comparison.to_json]


def test_each_writer_expands_home_and_keeps_the_link_and_the_mode(writers, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    private, link = tmp_path / "private", tmp_path / "link"
    link.symlink_to("private")
    for write in writers:
        private.write_text("old")
        private.chmod(0o600)
        write("~/link")
        assert link.is_symlink() and mode(private) == 0o600 and private.stat().st_size > 100
    assert sorted(os.listdir(tmp_path)) == ["link", "private"]


def test_each_writer_writes_through_a_pipe(writers, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    for write in writers:
        write(tmp_path / "file")
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(pipe.read_bytes)
            write(pipe)
        assert pipe.is_fifo() and len(received.result()) == (tmp_path / "file").stat().st_size


def test_standard_output_that_is_appended_to_a_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as file:
        files.write_text(f"/dev/fd/{file.fileno()}", "result\n")
        file.write("later\n")
    assert log.read_text() == "earlier\nresult\nlater\n"


def test_a_private_file_is_private_while_it_is_written_and_a_new_one_follows_the_umask(tmp_path):
    private, new, usual = tmp_path / "private", tmp_path / ("n" * 255), tmp_path / "usual"
    private.touch(0o640)
    if os.geteuid() == 0:
        os.chown(private, 1234, 5678)
    before = private.stat()
    with files.atomic(private) as partial:
        assert mode(partial) == mode(private)
    assert (private.stat().st_uid, private.stat().st_gid) == (before.st_uid, before.st_gid)
    files.write_text(new, "")
    usual.touch()
    assert mode(new) == mode(usual)


def test_a_read_only_file_and_a_folder_are_refused_and_a_dangling_link_is_followed(tmp_path):
    final, link = tmp_path / "final", tmp_path / "link"
    link.symlink_to(final)
    files.write_text(link, "submitted")
    final.chmod(0o444)
    with pytest.raises(OSError, match="final is read-only"):
        files.write_text(link, "draft")
    with pytest.raises(OSError, match="is a folder"):
        files.write_text(tmp_path, "draft")
    assert contents(tmp_path) == {"final": b"submitted", "link": b"submitted"}


def test_a_name_that_only_looks_like_a_home():
    assert files.user_path("~no such user.csv").name == "~no such user.csv"


@pytest.mark.parametrize("name", ["methods.tex", "references.bib", "curve.pdf", "comparison.json"])
def test_an_appendix_with_a_file_of_the_users_is_left_as_it_is(comparison, tmp_path, name):
    comparison.to_appendix(tmp_path)
    with (tmp_path / name).open("ab") as file:
        file.write(b"% mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"already holds {name}, which may be your own"):
        comparison.to_appendix(tmp_path)
    assert contents(tmp_path) == before


def test_an_appendix_without_a_list_of_its_files_is_left_as_it_is(comparison, tmp_path):
    "The first release wrote none."
    comparison.to_appendix(tmp_path)
    (tmp_path / files.WRITTEN).unlink()
    before = contents(tmp_path)
    done = cli("compare", "a.npz", "b.npz", "--out", tmp_path)
    assert done.returncode == 2 and "Choose another folder" in done.stderr
    assert contents(tmp_path) == before


NAMES = ["a", "b", "curve"]
OLD, NEW = dict.fromkeys(NAMES, b"old"), {"a": b"new", "b": b"new"}


def test_a_second_run_replaces_only_its_own_files(tmp_path):
    folder, paper = tmp_path / "deep" / "appendix", tmp_path / "paper"
    files.write_folder(folder, OLD, NAMES)
    (folder / "notes").write_text("mine")
    (folder / "a").chmod(0o600)
    (folder / "b").rename(paper)
    (folder / "b").symlink_to(paper)
    files.write_folder(folder, NEW, NAMES)
    found = contents(folder)
    assert found.pop(files.WRITTEN) and found == NEW | {"notes": b"mine"}
    assert mode(folder / "a") == 0o600 and paper.read_bytes() == b"new"


@pytest.mark.parametrize("is_there", [False, True])
@pytest.mark.parametrize("after_the_call", [False, True])
def test_an_interrupted_folder_is_all_old_or_all_new(
    tmp_path, monkeypatch, is_there, after_the_call
):
    for turn in count():
        folder, calls = tmp_path / str(turn) / "appendix", count()
        folder.parent.mkdir()
        if is_there:
            files.write_folder(folder, OLD, NAMES)
        before = contents(folder) if is_there else None

        def interrupting(function, turn=turn, calls=calls):
            def call(*args):
                is_now = next(calls) == turn
                if after_the_call or not is_now:
                    function(*args)
                if is_now:
                    raise KeyboardInterrupt

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "fsync"):
                patch.setattr(os, name, interrupting(getattr(os, name)))
            try:
                files.write_folder(folder, NEW, NAMES)
                break
            except KeyboardInterrupt:
                pass
        assert contents(folder) == before if is_there else not os.listdir(folder.parent)
    assert turn >= 3 and contents(folder).items() >= NEW.items()


KILLED = """import itertools, os, pathlib, sys
from cbm_sanity.common.files import write_folder
for turn in range(7):
    if not os.fork():
        calls, replace = itertools.count(), os.replace
        os.replace = lambda *paths: os._exit(0) if next(calls) == turn else replace(*paths)
        write_folder(pathlib.Path(sys.argv[1], str(turn)), {new}, {names})
    os.wait()
"""


def test_a_killed_run_never_mixes_old_and_new_and_the_next_completes_it(tmp_path):
    folders = [tmp_path / str(turn) for turn in range(7)]
    for folder in folders:
        files.write_folder(folder, OLD, NAMES)
    subprocess.run(
        [sys.executable, "-c", KILLED.format(new=NEW, names=NAMES), tmp_path], check=True
    )
    for folder in folders:
        assert len({path.read_bytes() for path in folder.glob("[!.]*")}) <= 1
        files.write_folder(folder, NEW, NAMES)
        assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == NEW


@pytest.mark.parametrize("text", ["\n=1+1", "\r\n@x", " \n -1+1", "\xa0=1", "\uff1d1", "a\r=1+1"])
def test_no_csv_cell_starts_a_formula(text):
    written = render(pd.DataFrame({"=name": [text], "drop": [-1.5]}), "csv")
    header, row = csv.reader(io.StringIO(written, newline=""))
    assert header == ["'=name", "drop"] and row[0][0] in "'a" and row[1] == "-1.5"


def test_a_commands_paths_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    READOUT.save("~/a.npz")
    Readout.load("~/a.npz").save("~/b.npz")
    words = ["compare", "~/a.npz", "~/b.npz", "--out=~/appendix", "--figures", "accuracy"]
    monkeypatch.chdir(tmp_path)
    assert cli(*words).returncode == 0
    assert (tmp_path / "appendix/table.tex").is_file() and not (tmp_path / "~").exists()


def test_pictures_paths_are_expanded(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.picture(0).save(tmp_path / "0.png")
    assert ImageFiles(["~/0.png"])[0].size == (16, 16)


def test_a_report_that_cannot_be_written_is_refused_before_training(tmp_path):
    read, report = declaration("10_audit").read, tmp_path / "report.html"
    read({"report": report})
    assert not list(tmp_path.iterdir())
    report.touch(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        read({"report": report})
