"""The Kedro hook that keeps concurrent cells from encoding the same texts."""

from typing import Any

from filelock import FileLock
from kedro.framework.hooks import hook_impl
from kedro.pipeline import Node

from vpt_pipeline.config.paths import get_state_directory
from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, Settings
from vpt_pipeline.methods import get_method
from vpt_pipeline.storage.hashing import hash_values

SHOTS_NODE = "embed_shots"
TEST_SET_NODE = "embed_test_set"
# Cells that differ in a setting with one of these suffixes share no embeddings, and need not wait for each other.
_ENCODER_SETTING_SUFFIXES = (*MODEL_SETTING_SUFFIXES, "template", "instruction", "prompt", "precision")


class EmbeddingLockHook:
    """Holds a file lock while a cell encodes its texts. Another cell with the same texts waits, and reads the cache.

    The lock is local to the machine, like the embedding cache, and is released if its process dies.
    """

    _settings: Settings | None = None  # None unless the run is a study's cell
    _lock: FileLock | None = None

    @hook_impl
    def before_pipeline_run(self, run_params: dict[str, Any], catalog: Any) -> None:
        self._settings = catalog.load("settings") if run_params["pipeline_names"] == ["study_cell"] else None

    @hook_impl
    def before_node_run(self, node: Node) -> None:
        node_name = node.name.rpartition(".")[2]
        if self._settings and node_name in (SHOTS_NODE, TEST_SET_NODE):
            lock_key = _compute_lock_key(self._settings, node_name)
            self._lock = FileLock(get_state_directory() / "embeddings" / f"{lock_key}.lock")
            self._lock.acquire()

    @hook_impl
    def after_node_run(self) -> None:
        self._release_lock()

    @hook_impl
    def on_node_error(self) -> None:
        self._release_lock()

    def _release_lock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None


def _compute_lock_key(settings: Settings, node_name: str) -> str:
    """Return a hash of the node's texts and encoders. All seeds have the same test set, but each has its own shots."""
    values = get_method(settings.method).get_effective_settings(settings, "compute")
    values.pop("image_encoder", None)
    # The names are omitted, because two methods may name the same encoder by different settings.
    encoder_values = {
        value for name, value in values.items() if name.endswith(_ENCODER_SETTING_SUFFIXES) and isinstance(value, str)
    }
    seed = settings.seed if node_name == SHOTS_NODE else None
    return hash_values(settings.dataset, sorted(encoder_values), seed)[:16]
