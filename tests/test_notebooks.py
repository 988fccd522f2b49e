import json
import os

from tests.support.children import ROOT, on_stacks


@on_stacks("jax")
def test_the_quick_start_runs_and_shows_a_split(stack):
    os.environ["XLA_FLAGS"] = ""
    notebook, names = json.loads((ROOT / "notebooks/quick_start.ipynb").read_text()), {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert "split" in [event.kind for event in names["guard"].events]
