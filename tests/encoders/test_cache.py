import numpy as np
import pytest

from vpt_pipeline.encoders import cache
from vpt_pipeline.encoders.cache import PersistentCache, get_or_compute_vectors, open_cache
from vpt_pipeline.storage.outputs import Output

TEXTS = [str(number) for number in range(300)]


def embed_lengths(texts):
    return np.array([[len(text)] * 64 for text in texts])


def truncate_database(path):
    path.write_bytes(path.read_bytes()[:9000])


def corrupt_values(path):
    path.write_bytes(path.read_bytes().replace(np.float32(2).tobytes() * 8, np.float32(7).tobytes() * 8))


def test_each_text_is_computed_once_per_scope(empty_cache):
    computed_batches = []

    def compute_vectors(texts):
        computed_batches.append(texts)
        return np.array([[len(text)] for text in texts])

    get_or_compute_vectors("one", ["a", "bb", "a"], compute_vectors)
    assert get_or_compute_vectors("one", ["ccc", "bb"], compute_vectors).tolist() == [[3], [2]]
    get_or_compute_vectors("two", ["a"], compute_vectors)
    assert computed_batches == [["a", "bb"], ["ccc"], ["a"]]


@pytest.mark.slow
def test_database_size_stays_near_the_limit(empty_cache, monkeypatch):
    monkeypatch.setenv("VPT_CACHE_GB", "0.002")
    for start in range(0, 5000, 500):  # 20 MB in total
        texts = [str(number) for number in range(start, start + 500)]
        get_or_compute_vectors("", texts, lambda texts: np.ones((len(texts), 1000)))
    assert 0 < (open_cache().directory / "cache.db").stat().st_size < 5e6


@pytest.mark.parametrize("damage_database", [truncate_database, corrupt_values])
def test_corrupt_entries_are_recomputed_and_cached_again(tmp_path, monkeypatch, damage_database):
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path))
    expected = get_or_compute_vectors("scope", TEXTS, embed_lengths)
    np.testing.assert_array_equal(expected, embed_lengths(TEXTS))
    open_cache()._get_store().close()
    cache._get_shared_cache.cache_clear()
    damage_database(tmp_path / "computed" / "cache.db")
    np.testing.assert_array_equal(get_or_compute_vectors("scope", TEXTS, embed_lengths), expected)
    np.testing.assert_array_equal(get_or_compute_vectors("scope", TEXTS, compute=None), expected)


def test_an_unusable_directory_logs_one_warning_and_does_not_raise(tmp_path, monkeypatch, caplog):
    regular_file = tmp_path / "file"
    regular_file.touch()
    monkeypatch.setenv("VPT_CACHE_DIR", str(regular_file))
    np.testing.assert_array_equal(get_or_compute_vectors("scope", TEXTS, embed_lengths), embed_lengths(TEXTS))
    assert sum(str(regular_file) in message for message in caplog.messages) == 1


@pytest.mark.parametrize("exists", [False, True])
def test_cache_and_state_directories_have_owner_only_permissions(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    directories = [tmp_path / "computed", tmp_path / "vpt-pipeline"]
    tmp_path.chmod(0o755)
    if exists:
        for directory in directories:
            directory.mkdir()
            directory.chmod(0o755)
    get_or_compute_vectors("scope", TEXTS, embed_lengths)
    Output(tmp_path / "out.csv", "predict").write_bytes(b"text")
    assert [directory.stat().st_mode & 0o777 for directory in directories] == [0o700, 0o700]
    assert tmp_path.stat().st_mode & 0o777 == 0o755  # VPT_CACHE_DIR may be shared with other programs


def test_write_succeeds_if_another_thread_reopens_the_store_during_it(tmp_path):
    persistent_cache = PersistentCache(tmp_path, 10**6)

    class ReopeningValues(dict):
        def items(self):
            persistent_cache._store = None
            return super().items()

    persistent_cache.write(ReopeningValues(key=b"value"))
    assert persistent_cache.read(["key"]) == {"key": b"value"}
