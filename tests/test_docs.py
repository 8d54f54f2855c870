"""The tutorial's commands and the recipes of the docs run as they are written."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest
from conftest import REPO, read_json, run_command, write_features
from raw_files import prepare_and_load

from common.datasets import photos


def read_page(name):
    return (REPO / "docs" / name).read_text(encoding="utf-8")


def test_tutorial_commands_run(monkeypatch, capsys):
    """Uses a tiny encoder, one epoch and one seed, so the scores differ from the tutorial's."""
    pytest.importorskip("transformers")
    from test_encoder import save_network

    monkeypatch.setattr(photos, "DEFAULT_ENCODER", save_network("vit", "vit"))
    tutorial = read_page("tutorial.md")
    exec(re.search(r"```python\n(.*?)```", tutorial, re.S)[1], {})
    commands = re.findall(r"^    python (?:-m )?(.*)", tutorial.replace("\\\n", ""), re.M)
    extra_arguments = {"updn.py": ["--epochs", 1], "tools.compare": ["--epochs", 1, "--seeds", 1]}
    for script, *arguments in map(shlex.split, commands):
        if "--ckpt" in arguments:  # --epochs is part of a run directory's name
            arguments[arguments.index("--ckpt") + 1] += "-epochs=1"
        run_command(script.removesuffix(".py"), *arguments, *extra_arguments.get(script, []))
    assert len(commands) == 6
    assert "| updn+tds |" in capsys.readouterr().out
    with open("answers.csv", encoding="utf-8-sig") as file:
        row_count = len(list(csv.DictReader(file)))
    assert row_count == len(read_json("runs/updn-shapes-cp-epochs=1/results.json"))


def test_conversion_recipe_gives_preparable_files():
    for split in ("train", "test"):
        Path(f"{split}.txt").write_text(f"3|Is it {split}?|yes\n4|Où?|no\n", encoding="utf-8")
    exec(re.search(r"## Other shapes.*?```python\n(.*?)```", read_page("data.md"), re.S)[1], {})
    write_features("features.h5")
    assert prepare_and_load(".").test.questions.tolist() == ["Is it test?", "Où?"]
    assert json.loads(Path("train.jsonl").read_text().splitlines()[0])["answer"] == "yes"


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_relative_link_resolves():
    for path in [*REPO.glob("*.md"), *REPO.glob("docs/*.md")]:
        links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8"))
        for target, anchor in links:
            target_path = path.parent / target if target else path
            assert target_path.exists(), (path.name, target)
            assert not anchor or anchor in list_anchors(target_path), (path.name, target, anchor)
