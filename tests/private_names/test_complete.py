"""Each private name in the source stands in the table of its package, and the other way round."""

import ast
import functools

import pytest

from tests.private_names.uses import private_uses
from tests.support.children import ROOT

PACKAGE = ROOT / "memguard_callbacks"
# The last one also answers for the rest of the package.
HOMES = (
    "adapters/keras",
    "adapters/lightning",
    "adapters/loop",
    "adapters/torch_shared",
    "adapters/transformers",
    "graph_engine",
    "torch_engine",
    "xla_engine",
    "frameworks",
)
FACING_A_FRAMEWORK = (*HOMES, "causes", "parameter_servers")
DOCUMENTED_BY_PYTHON = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace", "_value_"}
# Private names of our own classes that are read from another instance. `_memguard*` are ours too.
OURS = {"_fit", "_keras_model", "_keys", "_patches", "_runner"}


@functools.cache
def used(home):
    """Each name, with a file that uses it."""
    uses = {}
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE).as_posix()
        is_at_home = next((h for h in HOMES if file.startswith(h)), HOMES[-1]) == home
        if is_at_home and path.name != "private_names.py":
            found = private_uses(path.read_text(), file.startswith(FACING_A_FRAMEWORK))
            uses.update(dict.fromkeys(found - DOCUMENTED_BY_PYTHON - OURS, file))
    return {name: file for name, file in uses.items() if not name.startswith("_memguard")}


def listed(home):
    """The dotted path of each name in a table. It is parsed, since some import their framework."""
    nodes = ast.walk(ast.parse((PACKAGE / home / "private_names.py").read_text()))
    table = next(ast.literal_eval(node) for node in nodes if isinstance(node, ast.Dict))
    return {
        f"{owner.replace(':', '.')}.{name}"
        for owners in table.values()
        for owner, names in owners.items()
        for name in names.replace("|", " ").split() or [""]
    }


def is_in(use, path):
    return (f".{use}" if use.endswith("_") else f".{use}.") in f".{path}."  # Or it is a prefix.


@pytest.mark.parametrize("home", HOMES)
def test_every_private_name_is_listed(home):
    paths = listed(home)
    assert {u: file for u, file in used(home).items() if not any(is_in(u, p) for p in paths)} == {}


@pytest.mark.parametrize("home", HOMES)
def test_every_listed_private_name_is_used(home):
    names = {part for path in listed(home) for part in path.split(".") if part.startswith("_")}
    parts = {part for use in used(home) for part in use.split(".")}
    assert {name for name in names if not any(is_in(part, name) for part in parts)} == set()


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("model._state.value", {"_state"}),
        ("self._model._state", {"_state"}),
        ("getattr(model, '_state', None)", {"_state"}),
        ("patch(model, '_save', around)", {"_save"}),
        ("replaced(model, '_save', value)", {"_save"}),
        ("from keras.src.losses import loss", {"keras.src.losses.loss"}),
        ("from torch.nn.modules import _Norm", {"torch.nn.modules._Norm"}),
        ("import jax._src.core", {"jax._src.core"}),
        ("loaded('tensorflow.python.eager')", {"tensorflow.python.eager"}),
        ("self._own, f'{phase}_step', name.endswith('_loss'), model.__dict__", set()),
    ],
)
@pytest.mark.parametrize("faces_a_framework", [False, True])
def test_the_scan_finds_each_kind_of_use(source, wanted, faces_a_framework):
    assert private_uses(source, faces_a_framework) == wanted
