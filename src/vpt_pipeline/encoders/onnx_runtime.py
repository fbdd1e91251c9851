"""The ONNX back end, which runs exported and quantized encoders without torch.

`IDENTITY.frame.json` stores an encoder's token template and the stem of its network's files: `STEM.onnx`,
`STEM.onnx.data` and `STEM.tokenizer.json`. A prompt's cached keys and values are in `IDENTITY.prefix.safetensors`.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from safetensors.numpy import load_file

from vpt_pipeline.encoders.tokenization import configure_tokenizer, deserialize_token_template
from vpt_pipeline.errors import VptError, summarize_error, wrap_import_errors
from vpt_pipeline.storage.files import write_atomically

if TYPE_CHECKING:
    from tokenizers import Tokenizer

InputFeed = dict[str, np.ndarray]  # a graph's inputs by name

NETWORK_FILE_SUFFIXES = ("tokenizer.json", "onnx.data", "onnx")  # in writing order: the graph marks the set complete


class OnnxNetwork:
    """An `EncoderNetwork` that runs one batch per core, which is faster than parallelizing within a batch."""

    max_batch_tokens = 512
    allows_padding = False

    def __init__(self, session: Any, constant_inputs: Mapping[str, Any]) -> None:
        self.session = session
        self.constant_inputs = constant_inputs
        self.input_names = [graph_input.name for graph_input in session.get_inputs()]
        self.thread_count = _get_thread_count()

    def run(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return self.session.run(None, build_input_feed(self.input_names, ids, mask, self.constant_inputs))[0]


class OnnxFiles:
    """One encoder's files in `directory`. Its tokenizer and network load on first use, once per process."""

    def __init__(self, directory: Path, identity: str, remedy: str = "Export the model again.") -> None:
        """`remedy` ends the error message for a missing or corrupt file."""
        self.directory = directory
        self.template_path = get_template_path(directory, identity)
        self.prefix_path = get_prefix_path(directory, identity)
        self.remedy = remedy
        with self._wrap_loading_errors():
            metadata = json.loads(self.template_path.read_bytes())
            self.stem = directory / Path(metadata.pop("network", identity)).name
            self.constant_inputs = metadata.pop("constants", {})
            self.precision = metadata.pop("precision", "float32")  # part of each cache key
            self.token_template = deserialize_token_template(metadata)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self._wrap_loading_errors():
            return load_tokenizer(Path(f"{self.stem}.tokenizer.json"))

    @cached_property
    def network(self) -> OnnxNetwork:
        with self._wrap_loading_errors():
            session = load_session(Path(f"{self.stem}.onnx"))
            has_prefix = any(graph_input.name == "prefix" for graph_input in session.get_inputs())
            return OnnxNetwork(session, load_file(self.prefix_path) if has_prefix else self.constant_inputs)

    def copy_to(self, output_directory: Path) -> None:
        """Copy each file atomically, and the template file last."""
        if output_directory.resolve() == self.directory.resolve():
            return
        if not Path(f"{self.stem}.onnx").exists():
            raise VptError(f"{self.directory} no longer contains this model's encoders. {self.remedy}")
        network_paths = [Path(f"{self.stem}.{suffix}") for suffix in NETWORK_FILE_SUFFIXES]
        for path in filter(Path.exists, [*network_paths, self.prefix_path, self.template_path]):
            with write_atomically(output_directory / path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)

    @contextmanager
    def _wrap_loading_errors(self) -> Iterator[None]:
        try:
            with wrap_import_errors():
                yield
        except VptError:
            raise
        except Exception as error:
            raise VptError(
                f"{self.directory} has a missing or damaged file ({summarize_error(error)}). {self.remedy}"
            ) from None


def get_template_path(directory: Path, identity: str) -> Path:
    return directory / f"{identity}.frame.json"


def get_prefix_path(directory: Path, identity: str) -> Path:
    return directory / f"{identity}.prefix.safetensors"


def build_input_feed(
    input_names: list[str], ids: np.ndarray, mask: np.ndarray, constant_inputs: Mapping[str, Any]
) -> InputFeed:
    """Return only the inputs in `input_names`, because ONNX Runtime rejects any that the graph does not declare."""
    inputs = {"ids": ids, "mask": mask} | {name: np.asarray(values) for name, values in constant_inputs.items()}
    return {name: inputs[name] for name in input_names}


def open_session(model: Path | bytes) -> Any:
    """Create a single-threaded CPU inference session from a file or a serialized model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_session(path: Path) -> Any:
    """Return an inference session for `path`, cached until the file is modified."""
    return _load_session(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=6)
def _load_session(path: Path, modification_time: int) -> Any:
    return open_session(path)


def load_tokenizer(path: Path) -> Tokenizer:
    """Return the tokenizer in the JSON file `path`, cached until the file is modified."""
    return _load_tokenizer(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=6)
def _load_tokenizer(path: Path, modification_time: int) -> Tokenizer:
    from tokenizers import Tokenizer

    return configure_tokenizer(Tokenizer.from_file(str(path)))


def _get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which torch reads and Dask and joblib workers set, or else the usable physical cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal():
        return max(1, int(limit))
    cpu_count = os.process_cpu_count() or 1
    return min(cpu_count, psutil.cpu_count(logical=False) or cpu_count)
