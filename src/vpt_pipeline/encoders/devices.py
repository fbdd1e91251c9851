"""Selection of the torch device, dtype and batch size."""

import logging
import platform
from functools import cache

import torch

from vpt_pipeline.config.resources import get_cpu_count
from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.errors import VptError, summarize_error

logger = logging.getLogger(__name__)

ACTIVATION_BYTES = 64  # approximate GPU memory per token and hidden unit


def resolve_device(name: str) -> torch.device:
    """Resolve `compute.device`. `auto` is a CUDA GPU that can run a kernel, or else the CPU; it is never MPS."""
    if name != "auto" and not torch.get_device_module(name).is_available():
        raise VptError(f"compute.device is {name}, but PyTorch detects no {name.upper()} device. Use auto or cpu.")
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return _find_working_device(torch.cuda.current_device(), allow_cpu=name == "auto")
    return torch.device("cpu" if name == "auto" else name)


def assign_gpu(device_name: str, worker_index: int) -> None:
    """Set this process's current GPU by round robin on `worker_index`, skipping GPUs that cannot run a kernel."""
    if device_name in ("auto", "cuda") and torch.cuda.is_available():
        device = _find_working_device(worker_index % torch.cuda.device_count(), allow_cpu=device_name == "auto")
        if device.type == "cuda":
            torch.cuda.set_device(device.index)


@cache
def _find_working_device(first_index: int, allow_cpu: bool) -> torch.device:
    """Return the first GPU, in cyclic order from `first_index`, that runs a kernel. With none, use the CPU or raise.

    `torch.cuda.is_available()` only counts GPUs. It is also true for one that this build has no kernels for, one
    with no free memory, and one that another process holds in exclusive mode.
    """
    gpu_count = torch.cuda.device_count()
    failures = []
    for offset in range(gpu_count):
        gpu = torch.device("cuda", (first_index + offset) % gpu_count)
        try:
            torch.ones(1, device=gpu).item()
        except RuntimeError as error:
            failures.append(f"{gpu}: {summarize_error(error)}")
        else:
            return gpu
    cause = f"PyTorch {torch.__version__} cannot run on any GPU ({'; '.join(failures)})"
    if not allow_cpu:
        raise VptError(
            f"compute.device is cuda, but {cause}. Use auto or cpu, free the GPU if it is in use, "
            "or install a PyTorch build that supports it: https://pytorch.org/get-started/locally/"
        )
    logger.warning("%s. Using the CPU; compute.device=cpu skips this check.", cause)
    return torch.device("cpu")


def get_fastest_precision(device: torch.device) -> str:
    """Return `bfloat16` if `device` supports it natively, and otherwise `float32`, which is faster than emulation."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float32"
    return "bfloat16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve `compute.precision`. Only the ONNX back end runs int8, so torch treats it as `auto`."""
    return getattr(torch, get_fastest_precision(device) if precision in ("auto", "int8") else precision)


def is_amd_with_avx512(device: torch.device) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


def describe_hardware(compute: ComputeSettings, uses_int8: bool = False) -> str:
    """Return the device name and the precision for a results table, such as "EPYC, 4 cores, float32"."""
    device = resolve_device(compute.device)
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    else:
        capabilities = torch.cpu.get_capabilities()
        core_count = min(capabilities["num_physical_cores"], get_cpu_count())
        device_name = f"{capabilities.get('cpu_name', platform.machine())}, {core_count} cores"
    precision = "int8" if uses_int8 else str(resolve_dtype(compute.precision, device)).removeprefix("torch.")
    return f"{device_name}, {precision}"


def estimate_batch_tokens(device: torch.device, hidden_units: int) -> int:
    """Return the token count of a batch that suits a CPU's cache, or fills a quarter of a GPU's free memory.

    `hidden_units` is the hidden size summed over the layers whose activations are in memory at the same time:
    one layer for inference, and all of them for backpropagation.
    """
    if device.type != "cuda":
        return max(1024, 1024 * 768 // hidden_units)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(max(free_bytes // 4 // (ACTIVATION_BYTES * hidden_units), 512), 2**17)
