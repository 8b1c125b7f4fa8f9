"""Programs written against the first release (b567f85) keep working.

That release wrote the fixtures, so mend the code and never them. `release_1_names.txt` lists its
public names, and all that its how-to pages and experiment notebooks import. People run their own
copies of those notebooks, exported cells and all. A name that moves leaves an import behind.
"""

import ast
import inspect
import json
import pkgutil
from importlib import import_module

import pytest
import typer
from conftest import FIXTURES, ROOT

from cbm_sanity import Readout, audit
from cbm_sanity.cli.main import app
from cbm_sanity.moved import MOVED, new_path

NAMES = (FIXTURES / "release_1_names.txt").read_text().splitlines()
OPTIONS = json.loads((FIXTURES / "release_1_options.json").read_text())


def resolve(name):
    "The object at `module:name`. A dataclass's field without a default gives None."
    module, _, path = name.partition(":")
    owner, _, member = path.rpartition(".")
    if owner and member in getattr(resolve(f"{module}:{owner}"), "__dataclass_fields__", ()):
        return None
    return pkgutil.resolve_name(name)


def check_calls(function, released):
    "Raise unless `function` takes each call that the `released` list of parameters took."
    old, today = ast.parse(f"def f({released}: pass").body[0].args, inspect.signature(function)
    positional, keywords = [a.arg for a in old.args], [a.arg for a in old.kwonlyargs]
    required = positional[: len(positional) - len(old.defaults)]
    required += [name for name, d in zip(keywords, old.kw_defaults, strict=True) if d is None]
    today.bind(**dict.fromkeys(required))
    today.bind(**dict.fromkeys(positional + keywords + (["any_other"] if old.kwarg else [])))
    by_position = today.bind(*positional, **dict.fromkeys(keywords)).arguments
    if [by_position.get(name) for name in positional] != positional:
        raise TypeError("the positional parameters are in another order")


def test_released_names_resolve_and_take_their_arguments():
    broken = []
    for line in NAMES:
        name, _, parameters = line.partition("(")
        try:
            found = resolve(name)
            if parameters:
                check_calls(found, parameters)
        except (ImportError, AttributeError, TypeError) as error:
            broken.append(f"{line}: {error}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=0, c=0: 0, lambda a, b, c=0: 0, lambda a, b=0: 0, lambda a, *, b=0, c=0: 0],
    ids=["reordered", "now required", "removed", "now keyword-only"],
)
def test_the_guard_notices_a_changed_signature(changed):
    check_calls(lambda a, b=0, d=0, *, c=0: 0, "a, b=..., *, c=...)")
    with pytest.raises(TypeError):
        check_calls(changed, "a, b=..., *, c=...)")


@pytest.mark.parametrize(("notebook", "defaults"), OPTIONS["notebooks"].items())
def test_released_notebook_parameters(notebook, defaults):
    cells = json.loads((ROOT / "nbs" / f"{notebook}.ipynb").read_text(encoding="utf-8"))["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    today = {line.targets[0].id for line in ast.parse("".join(cell["source"])).body}
    assert today >= set(defaults)


@pytest.mark.parametrize(("command", "flags"), OPTIONS["flags"].items())
def test_released_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert {flag for parameter in parameters for flag in parameter.opts} >= set(flags)


def shape(content, path=""):
    "Each key's path in a JSON value, with the kind of value that it holds."
    if not isinstance(content, dict):
        return {(path, "number" if type(content) in (int, float) else type(content).__name__)}
    return {entry for key, value in content.items() for entry in shape(value, f"{path}/{key}")}


def test_audit_json_1_only_gains_keys(tmp_path):
    released = json.loads((FIXTURES / "audit_v1.json").read_text())
    readout = Readout.load(FIXTURES / "audit_v1_input.npz")
    audit(readout, thresholds=released["thresholds"]).to_json(tmp_path / "audit.json")
    today = json.loads((tmp_path / "audit.json").read_text())
    assert today["version"] == released["version"] == 1
    assert shape(released) - shape(today) == set()
    for check, figure in [("swap", "swapped"), ("oracle", "oracle_head"), ("concepts", "tested")]:
        expected = released["checks"][check]["figures"][figure]
        assert today["checks"][check]["figures"][figure] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("old", [*MOVED, "training.families.cem"])
def test_a_moved_module_is_the_same_module_under_its_old_path(old):
    old = f"cbm_sanity.{old}"
    assert import_module(old) is import_module(new_path(old))
