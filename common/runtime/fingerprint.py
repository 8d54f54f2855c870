"""Fingerprints of the source code that a run has loaded.

A run records a digest of every module in its process, except the installed libraries. If all of
those files are unchanged, running the command again would load and execute the same code.
"""

import ast
import hashlib
import os
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

from common.utils.shell import REPO_DIRECTORY

OWN_PACKAGES = ("updn", "genb", "tds", "data", "eval", "common", "backbones", "baselines", "tools")
CodeFingerprint = dict[str, str]  # digests by `get_source_key`


def _get_library_prefixes() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), site.getusersitepackages()]
    directories += site.getsitepackages()
    # Clusters provide libraries through PYTHONPATH. The first entry is the script's directory.
    directories += [entry for entry in sys.path[1:] if any(Path(entry).glob("*.dist-info"))]
    return tuple(os.path.join(os.path.abspath(directory), "") for directory in directories)


@cache
def _compute_source_digest(source: bytes) -> str:
    """Return a digest of `source` that ignores comments, docstrings and formatting."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return hashlib.sha256(ast.dump(tree).encode(errors="replace")).hexdigest()[:16]


def _read_digest(path: Path) -> str | None:
    with suppress(OSError, SyntaxError, ValueError):
        return _compute_source_digest(path.read_bytes())
    return None


def _is_third_party(filename: str, library_prefixes: tuple[str, ...]) -> bool:
    """A wheel installs this repo's modules beside the libraries."""
    prefix = max(filter(filename.startswith, library_prefixes), key=len, default=None)
    if prefix is None:
        return False
    top_level_name = filename.removeprefix(prefix).partition(os.sep)[0]
    return top_level_name.removesuffix(".py") not in OWN_PACKAGES


def get_source_key(filename: str) -> str:
    """Return the key of a file in a fingerprint: its path, relative if it is in this repo."""
    path = Path(filename).resolve()
    if path.is_relative_to(REPO_DIRECTORY):
        path = path.relative_to(REPO_DIRECTORY)
    return path.as_posix()


def compute_code_fingerprint() -> CodeFingerprint:
    """Return a digest for each loaded module of this repo or of the user."""
    library_prefixes = _get_library_prefixes()
    fingerprint = {}
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})  # `module.__file__` could load a lazy module
        filename = attributes.get("__file__") or ""
        if not filename.endswith(".py") or _is_third_party(filename, library_prefixes):
            continue
        # The file may be edited while its old code runs, so keep one digest per import or reload.
        load = attributes.get("__spec__") or module
        digest = vars(load).setdefault("source_digest", _read_digest(Path(filename)))
        if digest:
            fingerprint[get_source_key(filename)] = digest
    return dict(sorted(fingerprint.items()))


def find_edited_files(recorded: CodeFingerprint) -> list[str]:
    """Return the recorded files that are missing or now hold other code."""
    return [path for path in recorded if _read_digest(REPO_DIRECTORY / path) != recorded[path]]


def find_changed_code(recorded: CodeFingerprint, current: CodeFingerprint) -> list[str]:
    """Return the edited files, and the user's modules that the recorded run did not load."""
    new_files = [path for path in current if os.path.isabs(path) and path not in recorded]
    return find_edited_files(recorded) + new_files
