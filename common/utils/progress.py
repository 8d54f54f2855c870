"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from common.errors import sanitize_text


def make_progress_bar(
    items: Iterable[Any] | None, title: str, total: int | None = None, **options: Any
) -> tqdm:
    """Return a bar that appears only for a slow operation, and updates rarely in a log file."""
    is_terminal = sys.stderr.isatty()
    options["delay"] = 1 if is_terminal else 5
    options["mininterval"] = 0.1 if is_terminal else 5
    return tqdm(items, sanitize_text(title), total, leave=False, ascii=True, **options)
