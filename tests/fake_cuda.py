"""A fake GPU: tensors stay in CPU memory, and each is tagged with whether it was moved to `FAKE_GPU`.

As with CUDA, an operation cannot mix tensors from both devices, and a GPU tensor cannot be converted to NumPy.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FAKE_GPU = torch.device("cpu", 1)
CROSS_DEVICE_OPERATIONS = {"__getitem__", "copy_", "_has_compatible_shallow_copy_type"}


def is_on_gpu(value):
    return getattr(value, "is_on_fake_gpu", False)


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")


def check_devices(name, args, tensors):
    """Raise the error that CUDA would for the operation `name`, given that one of its `tensors` is on the GPU."""
    if name in ("numpy", "__array__"):
        raise TypeError("Cannot convert a GPU tensor to a NumPy array.")
    if name not in CROSS_DEVICE_OPERATIONS and any(tensor.dim() and not is_on_gpu(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} received tensors on both the GPU and the CPU.")
    if name == "__getitem__" and not is_on_gpu(args[0]):
        raise RuntimeError("Cannot index a CPU tensor with a GPU tensor.")


class FakeCudaMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.gpu_operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        arguments = tree_leaves([args, kwargs])
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        has_gpu_input = any(map(is_on_gpu, tensors))
        if has_gpu_input and function == torch.Tensor.device.__get__:
            return FAKE_GPU
        if function == torch.Tensor.data.__set__:
            args[0].is_on_fake_gpu = is_on_gpu(args[1])
        elif has_gpu_input:
            check_devices(name, args, tensors)
        if has_gpu_input:
            self.gpu_operation_count += 1

        result = function(*args, **(kwargs or {}))
        devices = [value for value in arguments if is_device(value)]
        has_gpu_output = devices[0] == FAKE_GPU if devices else has_gpu_input and name != "cpu"
        if name in ("to", "cpu") and result is args[0] and has_gpu_output != has_gpu_input:
            result = result.clone()
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and not any(output is tensor for tensor in tensors):
                output.is_on_fake_gpu = has_gpu_output
        return result
