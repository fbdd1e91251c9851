"""A size-limited disk cache for the outputs of frozen models, shared by all processes."""

import hashlib
import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import diskcache
import numpy as np

from vpt_pipeline.config.paths import create_private_directory, get_cache_directory
from vpt_pipeline.errors import VptError

logger = logging.getLogger(__name__)

CHECKSUM_SIZE = 4  # bytes of CRC-32 before each stored value


class PersistentCache:
    """A key-value store on disk. Keys are hashes and values are bytes, so no text is stored and nothing is pickled.

    Storage errors never propagate: a failed read is a cache miss, and a failed write is discarded.
    """

    def __init__(self, directory: Path, size_limit: int) -> None:
        self.directory = directory
        self.size_limit = size_limit
        self._store: diskcache.Cache | None = None
        self._has_warned = False

    def read(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the values of those `keys` that are present and have a valid checksum."""
        values = {}
        with self._suppress_cache_errors():
            for key in keys:
                entry = self._get_store().get(key)
                if isinstance(entry, bytes) and entry[:CHECKSUM_SIZE] == _compute_checksum(entry[CHECKSUM_SIZE:]):
                    values[key] = entry[CHECKSUM_SIZE:]
        return values

    def write(self, values: Mapping[str, bytes]) -> None:
        """Store `values` in one transaction."""
        # Another thread may reopen the store, and a second connection would wait for this transaction's lock.
        with self._suppress_cache_errors(), (store := self._get_store()).transact(retry=True):
            for key, value in values.items():
                store.set(key, _compute_checksum(value) + value)

    def _get_store(self) -> diskcache.Cache:
        if self._store is None:
            create_private_directory(self.directory)  # an embedding reveals the content of its text
            # Small values are stored in SQLite, whose memory map would count as a streaming run's resident memory.
            options = {"size_limit": self.size_limit, "disk_min_file_size": 2**17, "sqlite_mmap_size": 0}
            self._store = diskcache.Cache(self.directory, **options)
        return self._store

    @contextmanager
    def _suppress_cache_errors(self) -> Iterator[None]:
        """Log the first storage error instead of raising it, and delete the database if it is corrupt."""
        try:
            yield
        except (sqlite3.Error, OSError, diskcache.Timeout) as error:
            if not self._has_warned:
                logger.warning("Cannot use the cache in %s: %s. Continuing without it.", self.directory, error)
            self._has_warned = True
            if type(error) is sqlite3.DatabaseError:  # corruption; its subclasses report a full or locked database
                self._delete_store()

    def _delete_store(self) -> None:
        if self._store is not None:
            self._store.close()
        self._store = None
        with suppress(OSError):
            for path in [*self.directory.glob("cache.db*"), *self.directory.glob("*/*/*.val")]:
                path.unlink()


_get_shared_cache = cache(PersistentCache)


def open_cache() -> PersistentCache:
    """Return the process-wide cache for the current `VPT_CACHE_DIR` and `VPT_CACHE_GB`."""
    gigabytes = os.environ.get("VPT_CACHE_GB", "2")
    if not gigabytes.replace(".", "", 1).isdigit():
        raise VptError(f"VPT_CACHE_GB must be a non-negative number of gigabytes, got {gigabytes!r}.")
    return _get_shared_cache(get_cache_directory() / "computed", int(float(gigabytes) * 1e9))


def get_or_compute_vectors(scope: str, texts: Sequence[str], compute: Callable[[list[str]], np.ndarray]) -> np.ndarray:
    """Return float32 [texts, dimension], calling `compute` with the distinct texts not yet cached under `scope`."""
    vector_cache = open_cache()
    keys = {text: hashlib.sha256((scope + text).encode()).hexdigest()[:32] for text in texts}
    entries = vector_cache.read(keys.values())
    if missing_texts := [text for text, key in keys.items() if key not in entries]:
        vectors = compute(missing_texts).astype(np.float32, copy=False)
        new_entries = {keys[text]: vector.tobytes() for text, vector in zip(missing_texts, vectors, strict=True)}
        vector_cache.write(new_entries)
        entries |= new_entries
    return np.stack([np.frombuffer(entries[keys[text]], np.float32) for text in texts])


def _compute_checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(CHECKSUM_SIZE)
