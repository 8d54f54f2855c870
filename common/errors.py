"""Errors in user input, which end a command with one line that names the cause and a fix."""

import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

EXTRA_BY_MODULE = {
    "matplotlib": "plot",
    "PIL": "images",
    "transformers": "images",
    "tokenizers": "images",
}
# Python's exception, and PyTorch's messages on CUDA, on Unix and on Windows
OUT_OF_MEMORY_PATTERN = "MemoryError|out of memory|can't allocate memory|not enough memory"


class InputError(Exception):
    """An error that the user can correct."""


class CorruptFileError(InputError):
    """A file is truncated or corrupt, so that a new copy may fix the error."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, str(self))


def sanitize_text(text: object) -> str:
    """Replace control characters, which a terminal would interpret, by spaces."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def format_items(items: Iterable[object], max_count: int = 8) -> str:
    """List the first `max_count` items for a message, and count the rest."""
    names = list(map(str, items))
    if len(names) > max_count:
        return f"{', '.join(names[:max_count])} and {len(names) - max_count:,} more"
    return ", ".join(names) or "nothing"


def find_duplicates(ids: Iterable[str]) -> list[str]:
    return [key for key, count in Counter(ids).items() if count > 1]


def raise_if_any(source: object, cases_by_kind: Mapping[str, Sequence[object]], hint: str) -> None:
    """Raise if any kind of error has a case, with each kind's count and first case."""
    descriptions = [
        f"{len(cases):,} {kind} (such as {cases[0]})"
        for kind, cases in cases_by_kind.items()
        if len(cases)
    ]
    if descriptions:
        raise InputError(f"{source}: {', '.join(descriptions)}; {hint}")


def command(function: Callable[[], object]) -> Callable[[], None]:
    """Wrap `function` to exit with one line instead of a traceback, unless the error is a bug."""

    def run_command() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may be ASCII
        try:
            function()
        except KeyboardInterrupt:
            print("interrupted; run the same command to resume", file=sys.stderr)
            sys.exit(130)
        except BrokenPipeError:
            sys.exit(141)
        except (InputError, OSError) as error:
            sys.exit(f"error: {sanitize_text(error)}")
        except ModuleNotFoundError as error:
            if error.name not in EXTRA_BY_MODULE:
                raise
            extra = EXTRA_BY_MODULE[error.name]
            sys.exit(f'error: this needs {error.name}; in the repo, run pip install ".[{extra}]"')
        except (MemoryError, RuntimeError) as error:
            if not re.search(OUT_OF_MEMORY_PATTERN, repr(error)):
                raise
            sys.exit("error: out of memory; free some, or for a method lower --bs or --hidden")

    return run_command
