"""Commands to suggest to the user, written for the user's shell and installation."""

import os
import re
import shlex
import sys
from pathlib import Path

REPO_DIRECTORY = Path(__file__).resolve().parents[2]


def get_default_root() -> Path:
    return Path(os.environ.get("VQA_DATA") or "data").expanduser()


def _quote_argument(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    if re.fullmatch(r"[\w+=:./\\-]+", argument):
        return argument
    return f'"{argument}"'  # cmd.exe has no single quotes


def format_command(module: str, *arguments: object, root: Path) -> str:
    """Return the command that runs `module` from the working directory, on data in `root`."""
    if "." in module:
        program = ["python", "-m", module]
    elif Path.cwd().resolve() == REPO_DIRECTORY:
        program = ["python", f"{module}.py"]
    elif Path(sys.argv[0]).name.startswith("vqa-"):
        program = [f"vqa-{module}"]
    else:
        program = ["python", str(REPO_DIRECTORY / f"{module}.py")]
    if root != get_default_root():
        arguments += ("--root", root)
    return " ".join(_quote_argument(str(argument)) for argument in [*program, *arguments])
