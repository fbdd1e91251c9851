"""Wall-clock time and peak memory of function calls and commands."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.results import Record

SCRIPTS_DIRECTORY = Path(sys.executable).parent

# Runs its arguments as a command and prints the peak resident memory in KiB. A child's peak starts at its parent's
# size, so the command is started from this small process and not from the benchmark.
_PEAK_MEMORY_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // (1024 if sys.platform == "darwin" else 1))
"""


@contextmanager
def enter_temporary_directory(keep_cache: bool = False) -> Generator[Path]:
    """Change to an empty directory, with this environment's scripts on PATH.

    The feature cache is empty unless `keep_cache` is true. Downloaded checkpoints stay available.
    """
    with TemporaryDirectory() as directory, chdir(directory):
        environment = {"PATH": f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
        if not keep_cache:
            environment["VPT_CACHE_DIR"] = f"{directory}/cache"
        with patch.dict(os.environ, environment):
            yield Path(directory)


def measure_call[T](function: Callable[..., T], *arguments: Any, warm_up: bool = False) -> tuple[float, T]:
    """Return the duration in seconds and the result of `function(*arguments)`, called with an empty feature cache.

    With `warm_up`, an untimed call comes first, so that loading models is not measured.
    """
    if warm_up:
        measure_call(function, *arguments)
    with enter_temporary_directory():
        start_time = time.perf_counter()
        result = function(*arguments)
        return time.perf_counter() - start_time, result


def measure_command(*command: object) -> Record:
    """Run `command` in a subprocess, and return its `seconds` and `peak_mb`."""
    start_time = time.perf_counter()
    peak_kib = subprocess.check_output([sys.executable, "-S", "-c", _PEAK_MEMORY_PROGRAM, *map(str, command)])
    return {"seconds": round(time.perf_counter() - start_time, 2), "peak_mb": int(peak_kib) // 1024}
