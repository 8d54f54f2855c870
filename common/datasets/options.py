"""The options of `prepare_dataset`, which are data.py's flags."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

UNRECORDED_OPTIONS = ("name", "root", "mirror", "device")  # they do not affect the prepared data


@dataclass(frozen=True)
class PrepareOptions:
    """Each field is the data.py flag of the same name; `input_directory` is --from."""

    name: str
    root: Path
    input_directory: Path | None = None
    train: Sequence[Path] | None = None
    test: Sequence[Path] | None = None
    val: Sequence[Path] | None = None
    features: Sequence[Path] | None = None
    images: Sequence[Path] | None = None
    fields: Sequence[str] | None = None
    encoder: str | None = None
    device: str | None = None
    skip_missing: bool = False
    regions: int | None = None
    scale: float | None = None
    min_count: int | None = None
    mirror: str | None = None

    @property
    def downloads_directory(self) -> Path:
        return self.root / "_downloads"

    @property
    def requests_photos(self) -> bool:
        """Whether features are computed from photos even if feature files exist."""
        return bool(self.images or self.encoder)

    def format_flags(self) -> list[str]:
        """Return the data.py flags that prepare the same data from any working directory."""
        arguments = []
        for name, value in asdict(self).items():
            if not value or name in UNRECORDED_OPTIONS:
                continue
            flag = "from" if name == "input_directory" else name.replace("_", "-")
            arguments.append(f"--{flag}")
            if isinstance(value, list | tuple):
                arguments += map(_format_value, value)
            elif value is not True:
                arguments.append(_format_value(value))
        return arguments


def _format_value(value: object) -> str:
    return os.path.abspath(value) if isinstance(value, Path) else str(value)
