"""Each public name explains itself, and its examples run.

`python tests/test_reference.py NAME...` prints what those names lack.
"""

import dataclasses
import doctest
import inspect
import re
import sys
import tempfile
from contextlib import chdir

import pytest

from cbm_sanity.site.reference import (
    arguments,
    docstring,
    explained,
    find,
    is_property,
    members,
    page,
    page_name,
    public_names,
)

NAMES = public_names()


def function_gaps(function):
    "What a function's docstring leaves unsaid, or says of arguments that it does not have."
    taken = {argument.name for argument in arguments(function)}
    listed = set(explained(function, "param"))
    if explained(function, "other_param"):
        listed |= {a.name for a in arguments(function) if a.kind is a.VAR_KEYWORD}
    yield from (f"Parameters lacks {name}" for name in sorted(taken - listed))
    yield from (f"{name} is no argument" for name in sorted(listed - taken))

    returns_something = inspect.signature(function).return_annotation not in (None, "None")
    if taken and returns_something and not docstring(function).returns:
        yield "no Returns"


def class_gaps(kind):
    "The arguments, fields and members of a class that have no explanation."
    # Users build few of our classes, so a field may be explained as an argument or an attribute.
    listed = explained(kind, "param") | explained(kind, "attribute")
    if dataclasses.is_dataclass(kind) or explained(kind, "param"):
        unlisted = [each.name for each in arguments(kind) if each.name not in listed]
        yield from (f"neither Parameters nor Attributes has {name}" for name in unlisted)
    for name, member in members(kind).items():
        if not inspect.getdoc(member):
            yield f"{name} has no docstring"
        elif not is_property(member):
            yield from (f"{name}: {gap}" for gap in function_gaps(member))


def gaps(thing):
    "All that the entry of a public function or class lacks."
    found = list(class_gaps(thing) if inspect.isclass(thing) else function_gaps(thing))
    return found if docstring(thing).examples else [*found, "no Examples"]


def test_gaps_are_found():
    def area(width, height) -> float:
        """A rectangle's area.

        Parameters
        ----------
        width
            In metres.
        """

    assert gaps(area) == ["Parameters lacks height", "no Returns", "no Examples"]


def failed_examples(name):
    "Run a name's examples, then its members', which may use the names that the first define."
    thing, names, report = find(name), {}, []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for part in [thing, *(members(thing).values() if inspect.isclass(thing) else [])]:
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(part) or "", names, name, None, 0)
        runner.run(test, out=report.append, clear_globs=False)
        names = test.globs
    return "".join(report)


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_is_complete_and_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert gaps(find(name)) == []
    assert failed_examples(name) == ""


@pytest.mark.parametrize("name", NAMES)
def test_the_page_has_what_help_has(name):
    thing, text = find(name), page(name)
    for section in ("param", "other_param", "attribute"):
        for entry in explained(thing, section):
            assert re.search(rf"\*\*`\**{re.escape(entry)}`\*\*", text), entry
    assert "## Example\n" in text and ">>>" not in text
    if inspect.isfunction(thing):
        for argument in arguments(thing):
            assert (argument.default is argument.empty) or f"{argument.name}=" in text


def test_names_that_the_search_cannot_tell_apart_link_to_each_other():
    assert "See also [`gain`](gain.qmd)" in page("Gain")
    assert "See also [`interventions.Score`]" in page("Score")
    assert "from cbm_sanity.interventions import Score\n" in page("interventions.Score")
    assert "See also [`Gain`](Gain-class.qmd)" in page("gain")


def test_no_two_pages_differ_in_case_alone():
    pages = [*map(page_name, NAMES), "index"]
    assert len({name.casefold() for name in pages}) == len(pages)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in sys.argv[1:] or NAMES:
            print(name, gaps(find(name)) or "is complete", failed_examples(name))
