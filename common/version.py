"""The release's version, which pyproject.toml reads."""

VERSION = "0.4.0"
