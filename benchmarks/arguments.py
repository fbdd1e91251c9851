"""The command-line argument that all benchmark scripts share."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path


def create_parser(description: str | None) -> ArgumentParser:
    """Return a parser whose first positional argument is `data_dir`."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=resolve_path, help="the directory with one subdirectory per dataset")
    return parser


def resolve_path(path: str) -> str:
    """Return `path` as an absolute path, which stays valid when a benchmark changes the working directory."""
    return str(Path(path).resolve())
