"""Runs each `python` block of the README and the manual: a page's blocks in order, together.

A block may use the names of `Scene` without defining them. One with `>>>` is a doctest.
"""

import doctest
import re

import pytest

from tests.docs.scene import SCENES, Scene
from tests.support.children import ROOT, run_in_child

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Each is padded to its place in the page, so that a traceback gives the page's line."""
    text = page.read_text()
    for found in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        code = re.sub(f"(?m)^{found[1]}", "", found[2])
        yield "\n" * text.count("\n", 0, found.start(2)) + code


def stack_for(page):
    """Return a stack whose parent has already imported the most of what a page needs."""
    words = set(re.findall(r"\w+", "".join(examples(page))))
    if words & {"tf", "strategy"}:
        return "tensorflow"
    return next((name for name in ("transformers", "lightning", "torch") if name in words), "jax")


def run_examples(page):
    scene, names = SCENES.get(page.name, Scene)(), {}
    for code in examples(page):
        if ">>>" in code:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert doctest.DocTestRunner().run(test).failed == 0
            continue
        compiled = compile(code, str(page), "exec")
        for name in (set(re.findall(r"(?<![\w.])\w+", code)) & set(dir(scene))) - names.keys():
            names[name] = getattr(scene, name)
        exec(compiled, names)


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    run_in_child(stack_for(page), run_examples, {"page": page}, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_nothing_installs_this_package_by_name(page):
    text = page.read_text()
    assert not re.search(r"pip install ([-\w]+ )*\"?memguard", text)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
