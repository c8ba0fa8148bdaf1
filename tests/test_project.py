"""Import layering, and the examples and links in the documentation."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = (
    "cli review_app pipeline execution tasks training exporters encoders runtime models video"
).split()
PACKAGE = ROOT / "src/actline"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = "recognisers", "scale", "scoring", "usage"
USAGE = (ROOT / "docs/usage.md").read_text()


def extract_commands(page):
    """Return the commands in `sh` blocks. `console` blocks need other machines, data or time."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return re.findall(r"^actline (.*)", "".join(blocks), re.MULTILINE)


def get_layer_index(name):
    layer = name.partition(".")[0]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


@cache
def build_import_graph():
    """Map each module to the modules that it imports, including within functions."""
    files = {
        ".".join(f.relative_to(PACKAGE).with_suffix("").parts): f for f in PACKAGE.rglob("[!_]*.py")
    }

    def find_imports(file):
        nodes = (n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom))
        names = (
            name for n in nodes for a in n.names for name in (n.module, f"{n.module}.{a.name}")
        )
        return {name[8:] for name in names if name.startswith("actline.")} & files.keys()

    return {name: find_imports(file) for name, file in files.items()}


def test_modules_import_only_lower_layers():
    for name, dependencies in build_import_graph().items():
        assert [
            dependency
            for dependency in dependencies
            if get_layer_index(dependency) < get_layer_index(name)
        ] == [], name


def test_imports_form_no_cycle():
    assert (
        len(list(TopologicalSorter(build_import_graph()).static_order())) > 100
    )  # It raises for a cycle.


def test_prediction_imports_no_torch():
    modules = ", ".join(
        f"actline.{name}" for name in build_import_graph() if name.endswith(".predict")
    )
    script = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    assert modules.count(".predict") == 7
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES))
        for page in PAGES
        if extract_commands(page)
    ],
)
def test_documented_commands_run(cli, clean_video, page, actions, attempts):
    shutil.copy(clean_video, "match.mp4")
    for name in ("clips", "other-clips", "archive"):
        Path(name).symlink_to(actions)
    shutil.copytree(actions / "dawn", "examples/passing")
    shutil.copytree(actions / "dusk", "more-examples/shooting")
    shutil.copytree(attempts.parent, ".", dirs_exist_ok=True)
    shutil.copy("0.mp4", "attempt.mp4")
    for line in extract_commands(page):
        assert cli(*shlex.split(line)).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_documentation_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_documented_python_example_runs(clean_video, capsys):
    shutil.copy(clean_video, "match.mp4")
    exec(re.search(r"```python\n(.*?)```", USAGE, re.DOTALL)[1], {})
    assert "missing.mp4: cannot be read" in capsys.readouterr().out
