"""The reference's tables are the only ones, so they must be complete."""

import ast
import inspect
import re

from memguard_callbacks import MemGuard
from tests.support.children import ROOT


def table_under(heading):
    """The cells of each row of the first table there."""
    section = (ROOT / "docs/reference.md").read_text().partition(f"\n## {heading}\n")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()
    return [line.split("|")[1:-1] for line in lines[2:]]


def code_in(cell):
    return re.findall(r"`([^`]+)`", cell)


def recorded_details():
    """For each kind of event, the details that the source names."""
    details = {}
    for source in (ROOT / "memguard_callbacks").rglob("*.py"):
        for call in ast.walk(ast.parse(source.read_text())):
            method = getattr(getattr(call, "func", None), "attr", "")
            if method in ("record", "record_once"):
                kind = call.args[method == "record_once"]
                if isinstance(kind, ast.Constant):
                    details.setdefault(kind.value, set()).update(k.arg for k in call.keywords)
            elif getattr(getattr(call, "func", None), "id", "") == "Applied":  # A remedy.
                details.setdefault(call.args[0].value, set())
    return {kind: names - {None, "quiet"} for kind, names in details.items()}


def test_every_argument_is_listed_with_its_default():
    listed = {
        name: ast.literal_eval(code_in(default)[0])
        for names, default, _ in table_under("`MemGuard`")
        for name in code_in(names)
    }
    parameters = inspect.signature(MemGuard).parameters
    assert listed == {name: parameter.default for name, parameter in parameters.items()}


def test_every_event_is_listed_with_its_details():
    listed, recorded = {}, recorded_details()
    for kind, _, details in table_under("Events"):
        listed.setdefault(code_in(kind)[0], set()).update(code_in(details))
    assert listed.keys() == recorded.keys()
    assert {
        kind: names - listed[kind] for kind, names in recorded.items() if names - listed[kind]
    } == {}
