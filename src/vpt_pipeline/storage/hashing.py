"""Content hashes and random seeds that are stable across processes and releases."""

import hashlib
import json
from pathlib import Path


def hash_values(*values: object) -> str:
    """Return the SHA-256 hex digest of JSON-serializable `values`. The order of dictionary keys is ignored."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: object) -> int:
    """Return a 60-bit random seed that depends only on the JSON-serializable `values`."""
    return int(hash_values(*values)[:15], 16)


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(text: str) -> bytes:
    """Return an 8-byte hash of `text`. Models and journals store it to recognize a text without containing it."""
    return hashlib.sha256(text.encode()).digest()[:8]
