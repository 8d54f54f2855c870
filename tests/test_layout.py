"""The scripts can be copied out, imports point one way, and the documented examples run."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from conftest import REPO, TINY_FLAGS, are_state_dicts_equal, load_weights, read_json, run_command

SCRIPTS = ("updn", "genb", "tds", "data", "eval")
PACKAGES = ("common", "backbones", "baselines", "tools")
LAYERS = [  # prefixes of module names; a module may import from its own line and those below it
    "tools",
    "baselines",
    "common.train common.adapt",
    "common.jobs",
    "common.flags",
    "common.evaluation",
    "common.checkpoint",
    "backbones.",
    "common.datasets",
    "common.fast",
    "common.runtime",
    "common.storage",
    "common.utils",
    "common backbones",
    "genb tds data",
    "updn eval",
]
MODULE_PATHS = {
    ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", *(f"{package}/**/*.py" for package in PACKAGES))
    for path in REPO.glob(pattern)
}
ADAPTATION_METHOD = """
import tds
from common import flags
from common.adapt import adapt

def setup(job):
    optimizer = tds.sgd(job.network.parameters(), job.args.lr)
    return lambda batch: tds.step(job.network, optimizer, batch.v, batch.q)

def run(argv=None):
    return adapt(__file__, flags.adapting("Mine.", lr=0.1), setup, argv=argv)
"""


def read_library_part(module):
    """Return a module's source, which for a script ends at its command line."""
    return MODULE_PATHS[module].read_text(encoding="utf-8").split("\n# The command line.")[0]


def list_imports(module):
    for node in ast.walk(ast.parse(read_library_part(module))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in MODULE_PATHS else node.module for member in members)


def get_layer_index(module):
    return next(
        index for index, line in enumerate(LAYERS) if module.startswith(tuple(line.split()))
    )


def read_examples(index, released_name):
    """Return an example of docs/extending.md, and also release 0.3.0's text if that differs."""
    page = (REPO / "docs/extending.md").read_text(encoding="utf-8")
    released = (REPO / f"tests/examples/{released_name}_0.3.0.txt").read_text(encoding="utf-8")
    examples = {released: "0.3.0", re.findall(r"```python\n(.*?)```", page, re.S)[index]: "docs"}
    return [pytest.param(source, id=name) for source, name in examples.items()]


def test_only_the_five_scripts_are_at_the_top_level():
    assert {path.stem for path in REPO.glob("*.py")} == set(SCRIPTS)


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_is_independent_of_the_packages_above_its_command_line(script):
    imported = {name.split(".")[0] for name in list_imports(script)}
    assert imported - sys.stdlib_module_names <= {"torch", "numpy", *SCRIPTS}
    assert not re.search(r"\bjob\b", read_library_part(script))


def test_imports_point_one_way():
    graph = {module: set(list_imports(module)) & MODULE_PATHS.keys() for module in MODULE_PATHS}
    edges = [(module, imported) for module in graph for imported in graph[module]]
    assert not [(a, b) for a, b in edges if get_layer_index(b) < get_layer_index(a)]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # no cycle


def test_each_console_script_prints_its_help(monkeypatch, capsys):
    project = tomllib.loads((REPO / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert len(project["scripts"]) == 6
    for name, entry_point in project["scripts"].items():
        monkeypatch.setattr(sys, "argv", [name, "--help"])
        with pytest.raises(SystemExit):
            resolve_name(entry_point)()
        assert "--root" in capsys.readouterr().out


@pytest.mark.parametrize("example", read_examples(0, "copied_scripts"))
def test_copied_scripts_learn_in_the_documented_example(example):
    for script in SCRIPTS:
        shutil.copy(REPO / f"{script}.py", ".")
    blocked_modules = (*PACKAGES, "h5py", "tqdm")
    lines = [
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))",
        example,
        "assert score['all'] > 90 and score['questions'] == 500  # chance is 25",
        "assert all(optimizer.state for optimizer in optimizers)",
        "import os; assert os.path.samefile(genb.__file__, 'genb.py')",
    ]
    Path("example.py").write_text("\n".join(lines))
    environment = {**os.environ, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "example.py"], env=environment, check=True)


@pytest.mark.parametrize("example", read_examples(1, "new_method"))
def test_documented_method_trains_and_is_then_reused(tiny_dataset, example):
    Path("mine.py").write_text(example)
    arguments = [sys.executable, "mine.py", *map(str, TINY_FLAGS), "--out", "out"]
    environment = {**os.environ, "PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1"}
    for expected in ("saved in", "nothing was run"):
        assert expected in subprocess.check_output(arguments, env=environment, text=True)
    assert read_json("out/metrics.json")["lineage"] == "mine"


def test_adaptation_method_may_return_a_step(ckpt, monkeypatch):
    Path("own_step.py").write_text(ADAPTATION_METHOD)
    monkeypatch.syspath_prepend(".")
    for method in ("own_step", "tds"):
        run_command(method, "--ckpt", ckpt, "--bs", 8, "--lr", 0.1, "--out", f"{method}-run")
    assert are_state_dicts_equal(load_weights("own_step-run"), load_weights("tds-run"))
