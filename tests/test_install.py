"""The built package, installed with no index and used outside the checkout.

Each environment is a real venv. It sees links to the few installed distributions that it is meant
to have, and nothing else of the environment that runs the tests.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

from tests.support.children import ROOT, stack_environment

SOURCES = ("pyproject.toml", "setup.cfg", "README.md", "LICENSE", "memguard_callbacks")
KERAS_JOB = """
import keras, numpy as np
from keras import layers
wide = [layers.Dense(2**20, "tanh"), layers.Dense(2, "tanh")]
model = keras.Sequential([keras.Input((2,)), *wide, layers.Dense(1)])
model.compile("sgd", "mse")
fit = lambda guard: model.fit(np.ones((192, 2)), np.ones((192, 1)), 192, callbacks=[guard])
"""
LIGHTNING_JOB = """
import pytorch_lightning as pl, torch
class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        return (self.weight * batch * torch.linspace(0, 1, 2**22)).tanh().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
data = torch.utils.data.DataLoader(torch.ones(64, 1), 64)
fit = lambda guard: pl.Trainer(max_epochs=1, callbacks=[guard]).fit(Module(), data)
"""
MAIN_JOB = """
import importlib.util, sys, psutil, memguard_callbacks
assert memguard_callbacks.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["tensorflow", "lightning", "{absent}"]))
limit = psutil.Process().memory_info().rss + 2**29
guard = memguard_callbacks.MemGuard(host_limit=limit)
fit(guard)
kinds = [event.kind for event in guard.events]
assert "split" in kinds and "approximate" not in kinds, guard.events
"""
JOBS = {
    "keras": (["keras", "jax"], KERAS_JOB + MAIN_JOB.format(absent="torch")),
    "lightning": (["pytorch-lightning"], LIGHTNING_JOB + MAIN_JOB.format(absent="keras")),
}


def run(*command, **options):
    environment = {**stack_environment("jax"), "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    clone = folder / "clone"
    shutil.copytree(ROOT, clone, ignore=_all_but_the_sources)
    identity = ["-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Sources"]):
        run("git", *step, cwd=clone)
    # The wheel is built from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def _all_but_the_sources(folder, names):
    return set(names) - set(SOURCES) if Path(folder) == ROOT else {"__pycache__"}


def new_environment(*wanted):
    """The Python of a venv with these distributions, pip, and all that they require."""
    venv.create("env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": os.path.abspath("env")}))
    pending, seen = [Requirement(name) for name in (*wanted, "pip", "setuptools")], set()
    while pending:
        requirement = pending.pop()
        distribution = importlib.metadata.distribution(requirement.name)
        extras = ("", *requirement.extras)
        if (distribution.name, extras) in seen:
            continue
        seen.add((distribution.name, extras))
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras):
                pending.append(needed)
    return os.path.abspath("env/bin/python")


def versions(python):
    listing = "for d in m.distributions(): print(d.name + '==' + d.version)"
    return set(run(python, "-c", f"import importlib.metadata as m\n{listing}").split())


def test_the_wheel_has_every_module_the_licence_and_the_types_marker(built):
    names = zipfile.ZipFile(built["wheel"]).namelist()
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("memguard_callbacks/**/*.py")}
    in_package = {name for name in names if ".dist-info/" not in name}
    assert in_package == {*modules, "memguard_callbacks/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_no_extra_asks_for_a_release_of_torch(built):
    """An upgrade would break the torch_xla of a TPU image."""
    wheel = zipfile.ZipFile(built["wheel"])
    text = wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA"))).decode()
    needs = [
        line.partition(" ")[2] for line in text.splitlines() if line.startswith("Requires-Dist")
    ]
    assert {str(r.specifier) for r in map(Requirement, needs) if r.name == "torch"} == {""}


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ("wheel", "keras"),
        pytest.param("git", "lightning", marks=pytest.mark.exhaustive),
        pytest.param("sdist", "keras", marks=pytest.mark.exhaustive),
    ],
)
def test_it_installs_changing_nothing_and_runs_with_one_framework(built, source, framework):
    distributions, job = JOBS[framework]
    python = new_environment(*distributions, "psutil", "nvidia-ml-py", "packaging")
    before = versions(python)
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-compile", built[source])
    assert [line.partition("==")[0].replace("_", "-") for line in versions(python) ^ before] == [
        "memguard-callbacks"
    ]
    run(python, "-c", job, timeout=300)
    assert "finished" in run("env/bin/memguard-callbacks", "report", "memguard_logs")


@pytest.mark.exhaustive
def test_the_notebooks_first_cell_installs_from_a_folder_of_wheels(built):
    Path("wheels").mkdir()
    shutil.copy(built["wheel"], "wheels")
    nvml = importlib.metadata.distribution("nvidia-ml-py")
    with zipfile.ZipFile(f"wheels/nvidia_ml_py-{nvml.version}-py3-none-any.whl", "w") as wheel:
        for file in nvml.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    notebooks = [nbformat.read(path, 4) for path in ROOT.glob("notebooks/*.ipynb")]
    (cell,) = {notebook.cells[1].source for notebook in notebooks}
    assert cell.split("--quiet")[1] in (ROOT / "docs/install.md").read_text()
    Path("cell.ipy").write_text(cell.replace("/kaggle/input/memguard-wheels", "wheels"))
    python = new_environment("ipython", "psutil", "packaging")
    run(python, "-m", "IPython", "--ipython-dir=.", "cell.ipy")
    run(python, "-c", "import pynvml; from memguard_callbacks import MemGuard; MemGuard()")
