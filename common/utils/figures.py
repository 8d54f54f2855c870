"""Create and save matplotlib figures, in which users' text is never parsed as markup."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from common.errors import InputError, sanitize_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LINE_COLORS = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00"]  # Okabe-Ito
BAR_COLORS = [*LINE_COLORS, "#f0e442"]  # yellow is too light for a line
LABEL_WIDTH = 32  # characters in a line


def wrap_label(label: str) -> str:
    """Break a long label into lines, so that it leaves room for the axes."""
    return textwrap.fill(sanitize_text(label), LABEL_WIDTH)


@contextmanager
def open_figure(output_path: Path, photo_path: Path | None) -> Iterator[Figure]:
    """Yield an empty figure, and then save it to `output_path`, which must not be `photo_path`."""
    import matplotlib.figure  # an optional dependency

    if output_path.suffix not in (".png", ".pdf", ".svg"):
        raise InputError(f"cannot save {output_path}; its name must end in .png, .pdf or .svg")
    if photo_path and output_path.resolve() == photo_path.resolve():
        raise InputError(f"the figure would overwrite the photo {photo_path}; name another file")
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = matplotlib.figure.Figure(layout="constrained")
        yield figure
        output_path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output_path, dpi=130)
    print(f"saved {sanitize_text(output_path)}")
