"""The on-disk format of models and visual prompts: a directory with a JSON manifest and a safetensors file."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from vpt_pipeline.errors import VptError, format_list, summarize_error
from vpt_pipeline.storage.files import write_atomically, write_bytes

FORMAT_VERSION = 3
_HASH_LENGTH = 16  # hex digits in the name of a tensor file

Tensors = dict[str, np.ndarray]


class InvalidArtifactError(VptError):
    """An artifact's manifest and tensors are inconsistent. `report_invalid_artifact` adds the path to the message."""


def write_artifact(directory: Path, kind: str, metadata: dict[str, Any], tensors: Tensors, *stale_paths: Path) -> None:
    """Write `metadata` to the manifest `kind`.json, and `tensors` to a safetensors file named by its hash.

    The manifest is replaced last, so an interrupted write leaves either the old artifact or the new one.
    `stale_paths` are files that describe the old artifact. They are deleted just before the manifest is replaced.
    """
    data = serialize_tensors(tensors)
    tensor_file_name = _build_tensor_file_name(kind, data)
    write_bytes(directory / tensor_file_name, data)
    manifest = {"format": FORMAT_VERSION, "tensors": tensor_file_name, **metadata}
    with write_atomically(directory / f"{kind}.json") as temporary_path:
        temporary_path.write_text(json.dumps(manifest, ensure_ascii=False, indent=1) + "\n", "utf-8")
        for path in stale_paths:
            path.unlink(missing_ok=True)
    for path in directory.glob(f"{kind}-{'[0-9a-f]' * _HASH_LENGTH}.safetensors"):
        if path.name != tensor_file_name:
            path.unlink()


def read_manifest(directory: Path, kind: str) -> dict[str, Any]:
    """Return the manifest without migrating it. Raise `VptError` if it is missing, invalid or of a newer format."""
    path = directory / f"{kind}.json"
    if not path.is_file():
        raise VptError(f"{directory} is not a {kind.replace('_', ' ')} directory: it has no {path.name}.")
    try:
        manifest = json.loads(path.read_bytes())
        is_newer_format = manifest["format"] > FORMAT_VERSION
        is_valid = "tensors" in manifest
    except ValueError, KeyError, TypeError:
        is_valid = False
    if not is_valid:
        raise VptError(f"{path} is damaged, or was not written by vpt-pipeline.")
    if is_newer_format:
        raise VptError(
            f"{path} has format {manifest['format']}, but this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade vpt-pipeline."
        )
    return manifest


def read_artifact(directory: Path, kind: str) -> tuple[dict[str, Any], Tensors]:
    """Return the manifest and the tensors, after verifying the hash of the tensor file."""
    manifest = read_manifest(directory, kind)
    path = directory / Path(manifest["tensors"]).name
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        if read_manifest(directory, kind) != manifest:  # a concurrent save replaced the artifact
            return read_artifact(directory, kind)
        raise VptError(f"{path} is missing. Copy the whole directory.") from None
    if _build_tensor_file_name(kind, data) != path.name:
        raise VptError(f"{path} is truncated or damaged: its hash does not match. Copy the directory again.")
    return manifest, deserialize_tensors(data)


def serialize_tensors(tensors: Tensors) -> bytes:
    # safetensors ignores strides, so it would corrupt a transposed array.
    return safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in tensors.items()})


def deserialize_tensors(data: bytes) -> Tensors:
    return safetensors.numpy.load(data)


def add_key_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return `tensors` with `prefix` and a dot prepended to each key."""
    return {f"{prefix}.{key}": array for key, array in tensors.items()}


def select_by_key_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose key starts with `prefix` and a dot, with that part of the key removed."""
    return {key.removeprefix(f"{prefix}."): array for key, array in tensors.items() if key.startswith(f"{prefix}.")}


def check_tensor_keys(keys: Iterable[str], required: Iterable[str], optional: Iterable[str] = ()) -> None:
    """Raise `InvalidArtifactError` unless `keys` has all the `required` keys, and no others except `optional` ones."""
    keys, required = set(keys), set(required)
    reasons = []
    if missing_keys := required - keys:
        reasons.append(f"missing tensor keys: {format_list(sorted(missing_keys))}")
    if unknown_keys := keys - required - set(optional):
        reasons.append(f"unknown tensor keys: {format_list(sorted(unknown_keys))}")
    if reasons:
        raise InvalidArtifactError("; ".join(reasons))


@contextmanager
def report_invalid_artifact(manifest_path: Path) -> Iterator[None]:
    """Convert an error caused by the artifact's contents to a `VptError` that names its manifest."""
    try:
        yield
    except (InvalidArtifactError, KeyError, TypeError, ValidationError) as error:
        raise VptError(f"{manifest_path} is damaged ({summarize_error(error)}).") from None


def _build_tensor_file_name(kind: str, data: bytes) -> str:
    return f"{kind}-{hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]}.safetensors"
