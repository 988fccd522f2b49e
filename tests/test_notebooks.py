"""Each notebook, from top to bottom, in a real kernel."""

import contextlib
import os
import re
from pathlib import Path

import huggingface_hub
import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from memguard_callbacks import explain
from memguard_callbacks.report.report import Report
from memguard_callbacks.tpu.diagnose import diagnose_tpu
from tests.support.children import ROOT, stack_environment

NOTEBOOKS = ROOT / "notebooks"


def text_of(cell):
    """Lightning's Rich progress bar turns what is printed into displays."""
    outputs = cell.get("outputs", ())
    text = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    return re.sub(r"\x1b\[[\d;]*m", "", text)


class Session:
    def __init__(self, client):
        self._client = client

    def cell(self, tag):
        (cell,) = (c for c in self._client.nb.cells if tag in c.metadata.get("tags", ()))
        return cell

    def run(self, cell):
        self._client.execute_cell(cell, self._client.nb.cells.index(cell))

    def printed(self, tag):
        return text_of(self.cell(tag))

    def page(self):
        return self.cell("report").outputs[-1].data["text/html"]


@contextlib.contextmanager
def has_run(name, startup=""):
    """A kernel that has just run the whole notebook."""
    environment = {k: v for k, v in stack_environment("jax").items() if not k.startswith("TPU_")}
    # A user has none of the tests' flags. Keras and TensorBoard would import TensorFlow, slowly.
    Path("sitecustomize.py").write_text(f"import sys; sys.modules['tensorflow'] = None\n{startup}")
    environment["PYTHONPATH"] += os.pathsep + os.getcwd()
    environment.update(XLA_FLAGS="", TPU_SKIP_MDS_QUERY="1", IPYTHONDIR=os.path.abspath("ipython"))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    client = NotebookClient(notebook, timeout=300, km=AsyncKernelManager(transport="ipc", ip="ipc"))
    with client.setup_kernel(env=environment, cleanup_kc=True):
        session = Session(client)
        for cell in notebook.cells:
            session.run(cell)
        print(*map(text_of, notebook.cells))
        assert "<svg" in session.page()
        yield session


def runs():
    return Report.of_folder("memguard_logs").to_dict()["runs"]


@pytest.mark.parametrize(
    "name",
    ["keras_quick_start", pytest.param("lightning_quick_start", marks=pytest.mark.exhaustive)],
)
def test_a_quick_start_fails_recovers_is_interrupted_and_runs_again(name):
    with has_run(name) as session:
        assert explain(session.printed("failure")).resource in ("host_memory", "device_memory")
        assert "Stopped." in session.printed("interrupted")
        assert 'class="status interrupted"' in session.page()
        first = session.printed("guarded")
        session.run(session.cell("guarded"))
        for printed in (first, session.printed("guarded")):
            said = re.findall("MemGuard: .*? of 1,024 rows .*?(Trying|it fits)", printed)
            assert said == ["Trying", "it fits"]
    assert [run["status"] for run in runs()] == ["finished", "interrupted", "finished"]


@pytest.mark.exhaustive
def test_a_protected_pretrained_model_trains_and_predicts_on_longer_data():
    try:
        huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError:
        pytest.skip("huggingface.co can't be reached")
    with has_run("torch_quick_start", "import os; del os.environ['HF_HUB_OFFLINE']") as session:
        assert explain(session.printed("failure")).resource == "host_memory"
        assert re.search("(?s)a training step.*epoch 1: loss", session.printed("guarded"))
        assert "a prediction step" in session.printed("inference")
        assert session.printed("inference").count("LABEL_") == 16
    assert [run["status"] for run in runs()] == ["finished"] * 2


@pytest.mark.exhaustive
def test_the_plain_loop_dies_in_a_later_fold_and_the_guarded_one_finishes():
    if diagnose_tpu().chips:
        pytest.skip("the notebook would take this machine's TPU")
    # Python's own full collections come by chance, and a well-timed one saves the plain loop.
    with has_run("cross_validation", "import gc; gc.set_threshold(700, 10, 10**9)") as session:
        assert re.search("Failed in fold [2-5]", session.printed("failure"))
        assert explain(session.printed("failure")).resource in ("host_memory", "device_memory")
        assert "Fold 5 begins" in session.printed("guarded")
        assert re.search(r"accuracy: [789]\d%", session.printed("guarded"))
    assert [run["status"] for run in runs()] == ["finished"] * 10


@pytest.mark.exhaustive
def test_a_killed_run_is_explained_and_the_next_is_rescued():
    with has_run("my_notebook_died") as session:
        assert session.printed("failure").split()[-1] == "Killed"
        assert re.search("growing by.*\nKilled", session.printed("guarded"), re.DOTALL)
        assert "Saved a checkpoint" in session.printed("rescued")
    killed, rescued = runs()
    assert (killed["kill_cause"], killed["memory_growing"]) == ("memory_limit", True)
    assert rescued["status"] == "stopped"
    assert Path("rescue.keras").exists()


def test_no_notebook_is_left_out_or_stored_with_outputs():
    for path in NOTEBOOKS.glob("*.ipynb"):
        assert f'"{path.stem}"' in Path(__file__).read_text()
        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)
