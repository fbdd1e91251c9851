"""`VptError`, the exception that is shown to users, and helpers that format its messages."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class VptError(ValueError):
    """Invalid input or a missing prerequisite. Commands print the message, with its remedy, and no traceback."""


class BilingualError(VptError):
    """An error with a Chinese translation for the web pages. `str(error)` is the English message."""

    def __init__(self, english: str, chinese: str) -> None:
        super().__init__(english, chinese)
        self.chinese = chinese

    def __str__(self) -> str:
        return self.args[0]


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas, and append the count of the remaining ones."""
    names = [str(item) for item in items]
    joined = ", ".join(names[:max_items])
    if len(names) > max_items:
        return f"{joined} and {len(names) - max_items:,} more"
    return joined


def describe_unknown_name(kind: str, name: str, valid_names: Collection[str]) -> str:
    """Return an error message that suggests the closest of `valid_names`, or lists them if none is close."""
    matches = get_close_matches(name, list(valid_names), 1)
    remedy = f"Did you mean {matches[0]}?" if matches else f"Choose from {format_list(valid_names, 30)}."
    return f"There is no {kind} {name!r}. {remedy}"


def describe_validation_error(error: ValidationError, skip_levels: int = 0) -> str:
    """List each invalid field with its reason, omitting the first `skip_levels` components of its dotted name."""
    return format_list(
        f"{'.'.join(map(str, details['loc'][skip_levels:]))}: {details['msg']}" for details in error.errors()
    )


def describe_undecodable_path(path: str) -> str:
    """Return an error message for a `path` with surrogates, which Python substitutes for bytes that are not UTF-8."""
    name = next((part for part in PurePath(path).parts if SURROGATE_PATTERN.search(part)), path)
    return f"The name {SURROGATE_PATTERN.sub('?', name)} is not valid UTF-8, which this operation requires. Rename it."


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, or the exception's type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def find_user_error(error: BaseException | None) -> BaseException | None:
    """Return the first `VptError` or `OSError` in the `__cause__` chain, or None. Kedro wraps a dataset's errors."""
    while error and not isinstance(error, VptError | OSError):
        error = error.__cause__
    return error


@contextmanager
def wrap_import_errors() -> Iterator[None]:
    """Convert a `ModuleNotFoundError`, as raised in the light install, to a `VptError` with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "a library").partition(".")[0]
        raise VptError(
            f"This operation needs {library}, which is not installed. "
            "Run `pip install .` in the project directory, or use a model from `vpt export`."
        ) from error


@contextmanager
def wrap_worker_errors() -> Iterator[None]:
    """Convert any exception to a `VptError` with only a message, which a Dask worker can send to the client."""
    try:
        yield
    except Exception as error:
        user_error = find_user_error(error)
        raise VptError(str(user_error) if user_error else f"{type(error).__name__}: {error}") from error
