"""Progress reporting on standard error: a bar on a terminal, and periodic plain lines in a pipe or a log file."""

import sys
import time
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 30


class ProgressLog(tqdm):
    """A `tqdm` that prints at most one line per `LOG_INTERVAL_SECONDS`, with no control character."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._last_line_time = time.monotonic()
        super().__init__(*args, **options | {"leave": False, "miniters": 1})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        # `tqdm` passes `msg` only to erase a bar, and writes a carriage return if this returns True.
        if msg is None and time.monotonic() - self._last_line_time >= LOG_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            count = f"{self.n:,} of {self.total:,}" if self.total else f"{self.n:,}"
            elapsed = self.format_interval(self.format_dict["elapsed"])
            print(f"{self.desc}: {count} {self.unit.strip()} in {elapsed}", file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        """Do nothing, because a line in a log cannot be erased."""


def create_progress_bar(total: int | None, description: str, unit: str, is_enabled: bool = True) -> tqdm:
    """Return a progress bar. On a terminal, it appears after two seconds and is erased when it is closed."""
    options: dict[str, Any] = {"total": total, "desc": description, "unit": f" {unit}"}
    if not is_enabled:  # TQDM_DISABLE applies only where `disable` is not passed
        options["disable"] = True
    if sys.stderr.isatty():
        return tqdm(delay=2, mininterval=0.5, leave=False, **options)
    return ProgressLog(**options)
