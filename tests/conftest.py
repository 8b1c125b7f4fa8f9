import io
import os
import subprocess
import sys
import threading
import warnings
from contextlib import redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import settings

from cbm_sanity.cli.main import main
from cbm_sanity.data import shapes

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
BIN = Path(sys.executable).parent

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_SANITY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CBM_SANITY_DATA"):
        pytest.skip("CBM_SANITY_DATA is unset; it names the folder with cub30, cub-tables and awa")
    return Path(os.environ["CBM_SANITY_DATA"])


@pytest.fixture(scope="session")
def tiny():
    return shapes(n_train=96, n_val=32, n_test=32, size=16)


@pytest.fixture
def server():
    "A local server. It cuts `cut` bytes off its next answer, and honours ranges if `ranges`."

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
            start = asked * site.ranges
            site.asked.append(asked)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(site.body) - start))
            self.end_headers()
            cut, site.cut = site.cut, 0
            self.wfile.write(site.body[start : len(site.body) - cut])

    site = HTTPServer(("127.0.0.1", 0), Handler)
    site.cut, site.ranges, site.asked, site.url = (
        0,
        True,
        [],
        f"http://127.0.0.1:{site.server_port}/",
    )
    threading.Thread(target=site.serve_forever, daemon=True).start()
    yield site
    site.shutdown()
    site.server_close()


def command(program, *args, **options):
    "Run one of the environment's programs, as a user would."
    return subprocess.run(
        [BIN / program, *map(str, args)], capture_output=True, text=True, **options
    )


def cli(*args):
    "As `command` runs `cbm-sanity`, but in this process, which saves seconds of imports."
    out, err = io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True) as caught,
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        patch.setattr(sys, "argv", ["cbm-sanity", *map(str, args)])
        patch.setattr(warnings, "formatwarning", warnings.formatwarning)
        main()
    shown = "".join(
        f"{each.message}\n" for each in caught if issubclass(each.category, UserWarning)
    )
    return subprocess.CompletedProcess(args, end.value.code, out.getvalue(), shown + err.getvalue())


def papermill(notebook, out, **parameters):
    flags = [word for name, value in parameters.items() for word in ("-p", name, value)]
    return command("papermill", ROOT / "nbs" / f"{notebook}.ipynb", out, *flags)
