"""Run directories: their names, whose run they hold, and archiving an outdated run."""

import hashlib
import os
import re
from itertools import count
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from common.errors import InputError
from common.storage.format import FORMAT_VERSION, RUN_OUTPUT_FILES
from common.utils.shell import REPO_DIRECTORY

# Where a run reads, writes and computes. These may change between the starts of one run.
LOCATION_FLAGS = ("out", "root", "device", "cuda_graph", "ckpt")
MAX_NAME_BYTES = 120
TOP_LEVEL_METHODS = ("updn", "genb", "tds")  # the other built-in ones are in baselines/
Flags = dict[str, Any]


class RunRecord(TypedDict):
    """The content of run.json."""

    format: int
    method: str
    flags: Flags
    explicit_flags: NotRequired[list[str]]  # those that the user passed; from format 4
    inputs: dict[str, Any]  # fingerprints of everything else that determines the result


def _compute_name_suffix(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _slugify(value: object) -> str:
    """Return `value` as part of a file name. A lossy conversion gets a hash, to stay unique."""
    text = "+".join(value) if isinstance(value, list) else str(value)
    slug = re.sub(r"[^\w.+=-]", "_", Path(text).name)
    return text if slug == text else f"{slug}.{_compute_name_suffix(text)}"


def get_method_name(script: str) -> str:
    """Return the stem of the path `script`, after its directory's name if it could be ambiguous."""
    path = Path(os.path.abspath(script))
    name = path.name.removesuffix(".py")
    directory = path.parent.resolve()
    built_in_directory = REPO_DIRECTORY / "baselines"
    if name in TOP_LEVEL_METHODS:
        built_in_directory = REPO_DIRECTORY
    if (built_in_directory / path.name).exists():
        is_unambiguous = directory == built_in_directory
    else:
        is_unambiguous = directory in (REPO_DIRECTORY, Path.cwd())
    return name if is_unambiguous else f"{directory.name}.{name}"


def get_checkpoint_name(checkpoint_path: Path) -> str:
    """Return a checkpoint as part of a run's name: its own run's name, if that is in runs/."""
    path = checkpoint_path.resolve()
    if path.name != "model.pt":
        return _slugify(path)
    if path.parent.parent == Path("runs").resolve():
        return _slugify(path.parent.name)
    return _slugify(path.parent)


def make_run_path(prefix: str, flags: Flags, suffix: str) -> Path:
    """Return runs/PREFIX-FLAG=VALUE-...-SUFFIX."""
    parts = [prefix]
    for flag, value in sorted(flags.items()):
        flag = flag.replace("_", "-")
        parts.append(flag if value is True else f"{flag}={_slugify(value)}")
    name = "-".join([*parts, suffix] if suffix else parts)
    if len(name.encode()) > MAX_NAME_BYTES:
        truncated_name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        name = f"{truncated_name}.{_compute_name_suffix(name)}"
    return Path("runs", name)


def find_changed_flags(recorded: Flags, current: Flags) -> list[str]:
    """Return the flags that both have with different values, other than LOCATION_FLAGS."""
    flags = [flag for flag in current if flag in recorded and flag not in LOCATION_FLAGS]
    return [flag for flag in flags if recorded[flag] != current[flag]]


def find_changed_inputs(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Name the inputs that differ, other than the code. Earlier releases recorded fewer."""
    names = [name for name in current if name in recorded and name != "code"]
    return [f"the {name}" for name in names if recorded[name] != current[name]]


def _get_source_directory(record: RunRecord) -> str:
    return os.path.realpath(record["flags"]["ckpt"].removesuffix("model.pt"))


def _describe_other_command(recorded: RunRecord, current: RunRecord) -> list[str]:
    """Describe each difference between two runs that comes from a flag that a user passed."""
    explicit_flags = {*recorded.get("explicit_flags", recorded["flags"])}
    explicit_flags.update(current["explicit_flags"])
    changed_flags = find_changed_flags(recorded["flags"], current["flags"])
    flags = [flag for flag in changed_flags if flag in explicit_flags]
    has_other_checkpoint = recorded["inputs"].get("checkpoint") != current["inputs"].get(
        "checkpoint"
    )
    if has_other_checkpoint and _get_source_directory(recorded) != _get_source_directory(current):
        flags.append("ckpt")
    return [
        f"--{flag.replace('_', '-')} {recorded['flags'][flag]}, not {current['flags'][flag]}"
        for flag in flags
    ]


def check_run_directory(directory: Path, recorded: RunRecord | None, current: RunRecord) -> None:
    """Raise if `directory` holds outputs that the command of `current` did not write."""
    hint = "choose another --out, or delete that directory"
    if not recorded:
        outputs = [name for name in RUN_OUTPUT_FILES if (directory / name).exists()]
        if outputs:
            raise InputError(f"{directory} already holds {outputs[0]}, but no run.json; {hint}")
        return
    if recorded["format"] > FORMAT_VERSION:
        raise InputError(f"{directory} is from a later release; upgrade this code")
    if recorded["method"] != current["method"]:
        raise InputError(f"{directory} holds a run with method {recorded['method']}; {hint}")
    if current["flags"]["out"]:  # a default directory is named after its command's flags
        differences = _describe_other_command(recorded, current)
        if differences:
            raise InputError(f"{directory} holds a run with {'; '.join(differences)}; {hint}")


def archive_run(directory: Path) -> Path:
    """Move a run's files, and no others, to a new sibling directory NAME.oldN, and return it."""
    base = directory.resolve() if directory.name in ("", "..") else directory
    candidates = (base.with_name(f"{base.name}.old{number}") for number in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir()
    for name in (*RUN_OUTPUT_FILES, "run.json"):  # an interruption leaves no finished run
        if (directory / name).exists():
            (directory / name).rename(archive_directory / name)
    return archive_directory
