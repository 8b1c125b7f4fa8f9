import json
import os
import signal
import subprocess
import time

import nbformat
import pandas as pd
import psutil
import pytest
from conftest import BIN, command
from distributed import LocalCluster
from nbformat.v4 import new_code_cell, new_notebook

from cbm_sanity import read_records
from cbm_sanity.experiments.record import RECORD_TYPE

# It notes each start, waits while its hold file exists, and fails while its fail file does.
TOY = f"""import os, pathlib, time
with open("starts", "a") as file:
    print(x, os.getpid(), file=file)
while pathlib.Path(f"hold{{x}}").exists():
    time.sleep(0.05)
assert not pathlib.Path(f"fail{{x}}").exists(), "told to fail"
record = dict(version=1, notebook="toy", parameters=dict(x=x, tag=tag), figures=dict(square=x * x))
display({{"{RECORD_TYPE}": record}}, raw=True)"""
SWEEP = ["sweep", "toy.ipynb", "--grid", "x=1,2,3"]


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [
        new_code_cell("x = 0\ntag = None\ndata_dir = None", metadata={"tags": ["parameters"]}),
        new_code_cell(TOY),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), "toy.ipynb")
    (tmp_path / "starts").touch()


def starts():
    with open("starts") as file:
        return [tuple(map(int, line.split())) for line in file]


def wait_for(condition):
    deadline = time.time() + 120
    while not condition():
        assert time.time() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_point_is_kept_and_only_it_runs_again(tmp_path):
    (tmp_path / "fail2").touch()
    first = command("cbm-sanity", *SWEEP)
    assert (
        first.returncode == 1
        and "FAILED toy__x=2.failed.ipynb: AssertionError: told" in first.stdout
    )
    assert "told to fail" in (tmp_path / "records/toy__x=2.failed.ipynb").read_text()
    dry = command("cbm-sanity", *SWEEP, "--dry-run").stdout
    assert "failed  toy__x=2.ipynb" in dry and "done    toy__x=3.ipynb" in dry
    (tmp_path / "fail2").unlink()
    half = tmp_path / "records/toy__x=3.ipynb"
    half.write_text(half.read_text()[:300])
    for _ in range(2):
        assert command("cbm-sanity", *SWEEP).returncode == 0
    assert sorted(x for x, _ in starts()) == [1, 2, 2, 3, 3]
    assert sorted(os.listdir("records")) == [f"toy__x={x}.ipynb" for x in (1, 2, 3)]
    assert (
        command("cbm-sanity", "collect", "records", "--format", "csv").stdout
        == "x,square\n1,1\n2,4\n3,9\n"
    )


@pytest.mark.parametrize("flags", [[], ["--slim"]])
def test_a_finished_point_is_kept_with_a_warning_when_its_inputs_change(tmp_path, flags):
    table, notebook = tmp_path / "mine.csv", tmp_path / "toy.ipynb"
    table.write_text("a,b\n")
    sweep = ["cbm-sanity", "sweep", "toy.ipynb", "--set", "data_dir=mine.csv", *flags]
    assert command(*sweep).returncode == 0 and not command(*sweep).stderr
    table.write_text("a,c\n")
    assert "mine.csv has changed" in command(*sweep).stderr
    notebook.write_text(notebook.read_text().replace("x = 0", "x = 5"))
    done = command(*sweep)
    assert done.returncode == 0 and "code has changed" in done.stderr and len(starts()) == 1


@pytest.mark.parametrize(("kill", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_keeps_finished_points_and_leaves_no_kernel(tmp_path, kill, status):
    (tmp_path / "hold2").touch()
    sweep = subprocess.Popen(
        [BIN / "cbm-sanity", *SWEEP, "--workers", "1"],
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job ignores it
    )
    wait_for(lambda: len(starts()) == 2)
    sweep.send_signal(kill)
    assert sweep.wait() == status
    wait_for(lambda: is_gone(starts()[1][1]))
    assert os.listdir("records") == ["toy__x=1.ipynb"] and read_records("records")["square"][0] == 1


def test_a_dask_worker_dies_midway(tmp_path):
    (tmp_path / "hold1").touch()
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        sweep = subprocess.Popen(
            [BIN / "cbm-sanity", *SWEEP, "--scheduler", cluster.scheduler_address]
        )
        wait_for(lambda: 1 in dict(starts()))
        kernel = dict(starts())[1]
        worker = psutil.Process(kernel).parent().parent()
        assert worker.pid in [nanny.pid for nanny in cluster.workers.values()]
        worker.kill()
        wait_for(lambda: is_gone(kernel))
        (tmp_path / "hold1").unlink()
        assert sweep.wait(timeout=120) == 0
    assert sorted(read_records("records")["square"]) == [1, 4, 9]
    assert [x for x, _ in starts()].count(1) == 2


@pytest.mark.parametrize(
    ("kind", "option", "lines"),
    [
        (
            "slurm",
            "job_extra_directives=--gres=gpu:1",
            ["#SBATCH -p long", "--cpus-per-task=4", "#SBATCH --gres=gpu:1"],
        ),
        ("sge", "job_extra_directives=-pe smp 4", ["#$ -q long", "#$ -pe smp 4"]),
    ],
)
def test_job_scripts(kind, option, lines):
    settings = ["queue=long", "cores=4", "interface=lo", option]
    flags = [word for setting in settings for word in ("--cluster-option", setting)]
    done = command("cbm-sanity", *SWEEP, "--cluster", kind, *flags, "--dry-run")
    assert done.returncode == 0 and all(line in done.stdout for line in [*lines, "--nthreads 1"]), (
        done
    )
    assert not starts() and not os.path.exists("records")


def test_a_job_that_the_queue_refuses(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2\nexit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    flags = ["--cluster", "slurm", "--cluster-option", "interface=lo"]
    done = command("cbm-sanity", *SWEEP, *flags, timeout=100)
    assert done.returncode == 2 and "invalid partition" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["05_swap", "--grid", "lamda=0.1,1"], "Did you mean 'lam'"),
        (
            ["05_swap", "--grid", "family=cbm,cem", "--set", "regime=anchored"],
            "cem has no anchored",
        ),
        (["05_swap", "--set", "dataset=digits", "--set", "backbone=text_cnn"], "takes text"),
        (["05_swop"], "Did you mean '05_swap'"),
        (["toy.ipynb", "--grid", "x=1,,2"], "Cannot read"),
        (["toy.ipynb", "--grid", "x=1", "--set", "x=2"], "given twice"),
        (["toy.ipynb", "--scheduler", "unused", "--workers", "2"], "has its own workers"),
    ],
)
def test_a_bad_grid_runs_nothing(flags, message):
    done = command("cbm-sanity", "sweep", *flags)
    assert done.returncode == 2 and message in done.stderr and not os.path.exists("records")


def test_points_train_their_shared_models_once(cache):
    small = [
        "--set",
        "data_options=n_train=64,n_val=32,n_test=32",
        "--set",
        "seeds=0,1",
        "--set",
        "epochs=2",
    ]
    done = command(
        "cbm-sanity", "sweep", "05_swap", "--grid", "regime=reliability,multihead", *small, "--slim"
    )
    assert done.returncode == 0, done
    assert len(list(cache.glob("models/*.safetensors"))) == 4
    for path in read_records("records")["path"]:
        nbformat.validate(notebook := nbformat.read(path, 4))
        assert "image/png" not in json.dumps(notebook) and "input_path" not in json.dumps(notebook)
    assert command("cbm-sanity", "collect", "records", "--out", "table.csv").returncode == 0
    assert pd.read_csv("table.csv")["regime"].tolist() == ["multihead", "reliability"]
    assert (
        r"oracle\_head" in command("cbm-sanity", "collect", "records", "--format", "latex").stdout
    )
