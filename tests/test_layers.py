"""Imports go one way. Those within functions and those for type checkers count too."""

import ast
import functools
import graphlib

from tests.support.children import ROOT

PACKAGE = "memguard_callbacks"
# Lowest first. A module may import from its own layer and from those before it. A name stands for
# a module and all below it, and the longest name that fits a module counts.
LAYERS = [
    "aliases escaping name_table nests paths patching sizes tracebacks trainer_view",
    "argument_warnings events interrupts reasons settings",
    "frameworks",
    "dual_callback",
    "probes",
    "diagnosis",
    "causes",
    "run",
    "journal",
    "report",
    "recovery",
    "storage",
    "watch",
    "rescue",
    "graph_engine",
    "torch_engine",
    "xla_engine",
    "adapters",
    "tpu",
    "folds",
    "parameter_servers",
    "guard",
    "__init__",
    "cli doctor __main__ tpu.__main__",
]
TRAINERS = {
    "keras",
    "tf_keras",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
}
FRAMEWORKS = {*TRAINERS, "jax", "orbax", "tensorflow", "torch", "torch_xla", "torchmetrics"}


@functools.cache
def modules():
    """Each module's syntax tree, by its name within the package."""
    trees = {}
    for path in (ROOT / PACKAGE).rglob("*.py"):
        name = ".".join(path.relative_to(ROOT / PACKAGE).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def imported_by(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would escape these tests."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run_on_import(node):
    yield node
    is_for_checkers = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    if not isinstance(node, ast.FunctionDef):
        for child in node.orelse if is_for_checkers else ast.iter_child_nodes(node):
            yield from run_on_import(child)


def longest_prefix(name, among):
    while name and name not in among:
        name = name.rpartition(".")[0]
    return name


def own_imports(module):
    names = (name.partition(".") for name in imported_by(ast.walk(modules()[module])))
    inner = (rest for package, _, rest in names if package == PACKAGE)
    return {longest_prefix(name, modules()) or "__init__" for name in inner}


def packages_in(nodes):
    return {name.partition(".")[0] for name in imported_by(nodes)}


def height(module):
    heights = {name: number for number, layer in enumerate(LAYERS) for name in layer.split()}
    return heights.get(longest_prefix(module, heights))


def test_every_module_is_in_a_layer_and_every_layer_exists():
    assert [module for module in modules() if height(module) is None] == []
    assert set(" ".join(LAYERS).split()) - set(modules()) == set()


def test_no_module_imports_from_a_higher_layer():
    pairs = [(module, other) for module in modules() for other in own_imports(module)]
    assert ("guard", "run") in pairs  # It stands in a function, and under TYPE_CHECKING.
    assert [(module, other) for module, other in pairs if height(other) > height(module)] == []


def test_no_imports_form_a_circle():
    graph = {module: own_imports(module) for module in modules()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(modules())


def test_only_the_adapters_and_the_engines_load_a_framework():
    loading = {m for m, tree in modules().items() if packages_in(run_on_import(tree)) & FRAMEWORKS}
    assert {module.partition(".")[0] for module in loading} == {
        "adapters",
        "graph_engine",
        "torch_engine",
        "xla_engine",
    }


def test_the_torch_engines_know_no_trainer():
    engine = {m: tree for m, tree in modules().items() if m.startswith(("torch_", "xla_"))}
    assert engine
    assert [m for m, tree in engine.items() if packages_in(ast.walk(tree)) & TRAINERS] == []
