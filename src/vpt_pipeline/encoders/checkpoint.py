"""Locating, downloading and fingerprinting pretrained models, without importing torch or transformers.

Downloads come from Hugging Face, or from the mirror in HF_ENDPOINT.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from vpt_pipeline.encoders.cache import open_cache
from vpt_pipeline.errors import VptError, summarize_error
from vpt_pipeline.progress import ProgressLog
from vpt_pipeline.storage.hashing import hash_file, hash_values

OFFICIAL_ENDPOINT = "https://huggingface.co"
MIRROR_TOKEN_VARIABLE = "VPT_MIRROR_TOKEN"

_BRIVL_SUFFIX = ".pth"
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
_TOKENIZER_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
_CONFIG_PATTERNS = ("*config.json", "*index.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_MODEL_PATTERNS = (*_WEIGHT_PATTERNS, *_TOKENIZER_PATTERNS, *_CONFIG_PATTERNS)
# sentence-transformers adds a list of modules, its prompts, and a numbered directory for each module.
_MODULE_PATTERNS = (
    "modules.json",
    "config_sentence_transformers.json",
    *(f"[0-9]_*/{pattern}" for pattern in _MODEL_PATTERNS),
)
_NON_MODULE_DIRECTORY_PATTERNS = ("[!0-9]*/*", "*/*/*")  # such as onnx/, which duplicates the weights


class ModelUnavailableError(VptError):
    """A model is neither on this machine nor downloadable."""


@dataclass(frozen=True)
class Checkpoint:
    """A pretrained model at a fixed revision."""

    name: str  # a hub name, a directory, or the path of a BriVL checkpoint file
    revision: str  # the hub's commit hash, or the fingerprint of the local files

    @classmethod
    def find(cls, name: str) -> Checkpoint:
        """Return the current revision of the model `name`. A local path takes precedence over a hub name."""
        return cls(name, get_local_revision(name) or _fetch_snapshot_directory(name, None).name)

    @property
    def is_file(self) -> bool:
        """Whether this is a single-file BriVL checkpoint."""
        return self.name.endswith(_BRIVL_SUFFIX)

    @property
    def directory(self) -> Path:
        """The directory with the configuration, weights and tokenizer. Missing files are downloaded."""
        return _fetch_directory(self, include_modules=False)

    @property
    def directory_with_modules(self) -> Path:
        """`directory`, after also downloading the files that only sentence-transformers reads."""
        return _fetch_directory(self, include_modules=True)

    @property
    def config(self) -> dict[str, Any]:
        """The `transformers` configuration, which is empty for a static embedding model."""
        path = Path(self.name)
        directory = path if path.is_dir() else _fetch_snapshot_directory(self.name, self.revision)
        return self.read_json("config.json") if (directory / "config.json").is_file() else {}

    def read_json(self, filename: str) -> Any:
        """Parse one of the model's files, downloading only that file if it is missing."""
        is_local = Path(self.name).is_dir()
        path = Path(self.name, filename) if is_local else fetch_hub_file(self.name, filename, self.revision)
        if not path.is_file():
            raise VptError(f"The model {self.name} has no {filename}.")
        return json.loads(path.read_bytes())

    def verify_local_path(self) -> Path:
        """Return the path of a local model, after checking that its files still match `revision`."""
        path = Path(self.name)
        if not path.exists():
            raise VptError(f"The model {self.name} does not exist.")
        # The fingerprints of format 1 exclude the sentence-transformers modules.
        if not any(_compute_fingerprint(path, include_modules) == self.revision for include_modules in (True, False)):
            raise VptError(
                f"The weights in {self.name} have changed since this model was fitted. "
                "Restore the original files, or fit the model again."
            )
        return path


def get_local_revision(name: str) -> str | None:
    """Return the fingerprint of the model at the path `name`, or None if there is no such path. Sends no request."""
    return _compute_fingerprint(Path(name)) if Path(name).exists() else None


def fetch_hub_file(name: str, filename: str, revision: str | None) -> Path:
    """Return the local path of one file of a hub model. A request is sent only if the file is not cached."""
    import huggingface_hub

    if Path(name).is_absolute() or name.startswith(".") or name.endswith(_BRIVL_SUFFIX):
        raise ModelUnavailableError(f"The model {name} does not exist.")
    try:
        cached_path = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision, **_configure_download(name)))
    except Exception as error:
        raise _build_download_error(name, error) from error


@cache
def _fetch_directory(checkpoint: Checkpoint, include_modules: bool) -> Path:
    """Return the directory of a verified local model, or of a completely downloaded hub model."""
    name, revision = checkpoint.name, checkpoint.revision
    if checkpoint.is_file:
        raise VptError(f"The file {name} can only be used as a backbone. An encoder must be a hub name or a directory.")
    if Path(name).is_dir():
        return checkpoint.verify_local_path()
    directory = _fetch_snapshot_directory(name, revision)

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    module_patterns = _MODULE_PATTERNS if include_modules else ()
    ignored = list(_NON_MODULE_DIRECTORY_PATTERNS) if include_modules else ["*/*"]
    # Repositories often have the same weights in both formats. Try one at a time, starting with any that is on disk.
    for weight_pattern in sorted(_WEIGHT_PATTERNS, key=lambda pattern: not _find_files(directory, (pattern,))):
        allowed = [weight_pattern, *_TOKENIZER_PATTERNS, *_CONFIG_PATTERNS, *module_patterns]
        download = partial(snapshot_download, name, revision=revision, allow_patterns=allowed, ignore_patterns=ignored)
        if (
            _find_weight_files(directory, (weight_pattern,))
            and _find_tokenizer_files(directory)
            and (not include_modules or _can_verify_modules_offline(checkpoint, directory))
        ):
            # The client caches each revision's file list, so it detects an interrupted download without a request.
            with suppress(IncompleteSnapshotError):
                download(local_files_only=True)
                return directory
        try:
            download(**_configure_download(name))
        except Exception as error:
            raise _build_download_error(name, error) from error
        if _find_weight_files(directory):
            return directory
    raise VptError(f"The model {name} has no PyTorch weights ({' or '.join(_WEIGHT_PATTERNS)}).")


def _can_verify_modules_offline(checkpoint: Checkpoint, directory: Path) -> bool:
    """Return whether the repository's file list is cached, or else whether all its modules are on disk.

    If modules.json were missing, sentence-transformers would silently default to mean pooling.
    """
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        return bool(get_cached_repo_tree(checkpoint.name, revision=checkpoint.revision))
    if not (directory / "modules.json").is_file():
        return False
    modules = json.loads((directory / "modules.json").read_bytes())
    return all((directory / module["path"]).is_dir() or module["type"].endswith("Normalize") for module in modules)


def _fetch_snapshot_directory(name: str, revision: str | None) -> Path:
    """Return the cache directory of a hub model's revision. Only one configuration file is downloaded."""
    try:
        return fetch_hub_file(name, "config.json", revision).parent
    except VptError as error:
        try:  # a static embedding model has no config.json
            return fetch_hub_file(name, "modules.json", revision).parent
        except VptError:
            raise error from None


def _is_mirror_set() -> bool:
    from huggingface_hub import constants

    return constants.ENDPOINT != OFFICIAL_ENDPOINT


def _configure_download(model_name: str) -> dict[str, Any]:
    """Configure `huggingface_hub`, and return keyword arguments for `hf_hub_download` or `snapshot_download`."""
    from huggingface_hub import constants
    from huggingface_hub.utils import are_progress_bars_disabled

    class DownloadLog(ProgressLog):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Disable a snapshot's other two bars: its file count, and transferred bytes of an estimated total.
            if options.get("unit") != "B" or options.get("desc") == "Downloading bytes":
                options["disable"] = True
            super().__init__(*args, **options | {"desc": f"Downloading {model_name}", "unit": "bytes"})

        def set_description(self, desc: str | None = None, refresh: bool | None = True) -> None:
            """Ignore the new description, so that each line names the model."""

    options: dict[str, Any] = {}
    if not (sys.stderr.isatty() or are_progress_bars_disabled()):
        options["tqdm_class"] = DownloadLog
    if _is_mirror_set():
        # The stored token and HF_TOKEN are credentials for huggingface.co. False sends no token.
        options["token"] = os.environ.get(MIRROR_TOKEN_VARIABLE) or False
        # hf_xet fetches weights from Hugging Face's own storage, regardless of the endpoint.
        constants.HF_HUB_DISABLE_XET = True
    return options


def _build_download_error(name: str, cause: Exception) -> ModelUnavailableError:
    source, credentials = "Hugging Face", "`hf auth login`"
    if _is_mirror_set():
        source, credentials = "the mirror in HF_ENDPOINT", f"a token for the mirror in {MIRROR_TOKEN_VARIABLE}"
    return ModelUnavailableError(
        f"{name} is not a directory, and could not be downloaded from {source} ({summarize_error(cause)}). "
        "Check the name and the network connection, or pass the path of a local copy. "
        f"A private or gated model requires {credentials}."
    )


def _find_files(directory: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in directory.glob(pattern) if path.is_file()})


def _find_weight_files(directory: Path, patterns: tuple[str, ...] = _WEIGHT_PATTERNS) -> list[Path]:
    return _find_files(directory, (*patterns, *(f"0_*/{pattern}" for pattern in patterns)))


def _find_tokenizer_files(directory: Path) -> list[Path]:
    return _find_files(directory, (*_TOKENIZER_PATTERNS, "0_*/tokenizer.json"))


def _list_model_files(directory: Path, include_modules: bool) -> list[Path]:
    """Return the files that determine a local model's output. Raise `VptError` if a required one is missing."""
    if not (_find_files(directory, ("config.json", "modules.json")) and _find_weight_files(directory)):
        raise VptError(f"{directory} is not a model directory: it must contain config.json and a weights file.")
    if not _find_tokenizer_files(directory):
        raise VptError(f"{directory} contains no tokenizer. Save the model's tokenizer in that directory.")
    return _find_files(directory, _MODEL_PATTERNS + _MODULE_PATTERNS if include_modules else _MODEL_PATTERNS)


def _compute_fingerprint(model_path: Path, include_modules: bool = True) -> str:
    """Return a hash of a local model's file contents, cached by their paths, sizes and modification times."""
    is_single_file = model_path.suffix == _BRIVL_SUFFIX and model_path.is_file()
    paths = [model_path] if is_single_file else _list_model_files(model_path, include_modules)
    file_metadata = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = hash_values("fingerprint", file_metadata)
    if cached := open_cache().read([key]):
        return cached[key].decode()
    fingerprint = hash_values([hash_file(path) for path in paths])[:40]
    open_cache().write({key: fingerprint.encode()})
    return fingerprint
