"""Resolution of `auto` in `compute.precision` and `compute.device`, without importing torch where possible."""

import ctypes
import os
import platform
import sys
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import psutil

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.encoders.cache import open_cache
from vpt_pipeline.storage.hashing import hash_values


class _DeviceProbe(NamedTuple):
    device_type: str
    fastest_precision: str


def resolve_precision(compute: ComputeSettings) -> str:
    """Return the precision of the torch back end, `float32` or `bfloat16`. It treats `int8` as `auto`."""
    if compute.precision in ("auto", "int8"):
        return _probe_device(compute.device).fastest_precision
    return compute.precision


def is_on_cpu(compute: ComputeSettings) -> bool:
    """Return whether `compute.device` resolves to the CPU."""
    if compute.device != "auto":
        return compute.device == "cpu"
    return not (_has_cuda_driver() and find_spec("torch")) or _probe_device("auto").device_type == "cpu"


@cache
def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def _probe_device(device_name: str) -> _DeviceProbe:
    """Resolve `device_name` with torch. Importing torch takes seconds, so the result is cached until a reboot."""
    environment = platform.node(), round(psutil.boot_time()), sys.prefix, os.environ.get("CUDA_VISIBLE_DEVICES")
    key = hash_values("automatic device", device_name, environment)
    if "torch" not in sys.modules and (cached := open_cache().read([key])):
        return _DeviceProbe(*cached[key].decode().split())

    import torch

    from vpt_pipeline.encoders.devices import get_fastest_precision, resolve_device

    device = resolve_device(device_name)
    probe = _DeviceProbe(device.type, get_fastest_precision(device))
    # A fallback from a failing GPU is not cached: free memory or another torch build fixes it without a reboot.
    is_fallback = device_name == "auto" and device.type == "cpu" and torch.cuda.is_available()
    if not is_fallback:
        open_cache().write({key: " ".join(probe).encode()})
    return probe
