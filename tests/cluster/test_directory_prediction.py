import json
import re
import shutil
from pathlib import Path

import dask
import pandas as pd
import pytest
from distributed import LocalCluster
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline.classifier.persistence import compute_model_digest
from vpt_pipeline.cluster import client, directory_prediction
from vpt_pipeline.storage.hashing import hash_file, hash_values

pytestmark = pytest.mark.slow(seconds=2)

FILENAMES = ["a.csv", "b.parquet", "2027/c.csv"]
# A worker preload script. If `condition` holds for an output `path`, the worker dies after a partial write.
KILL_WHILE_WRITING = """
import os, pathlib, signal
from vpt_pipeline.tables import writing
def write_or_die(path, *arguments, write_file=writing._write_file):
    if {condition}:
        pathlib.Path("killed").touch()
        path.write_text("partial")
        os.kill(os.getpid(), signal.SIGKILL)
    write_file(path, *arguments)
writing._write_file = write_or_die
"""


@pytest.fixture(scope="module")
def scheduler_address():
    """Run an in-process cluster, which starts much faster than worker processes."""
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, dashboard_address=None) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def _write_input_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/2027").mkdir(parents=True)
    Path("in/_SUCCESS").touch()
    for seed, filename in enumerate(FILENAMES):
        texts, _ = make_single_label_rows(CLASS_NAMES, 10, seed)
        table = pd.DataFrame({"id": range(30), "text": texts})
        write_table = table.to_csv if filename.endswith(".csv") else table.to_parquet
        write_table(f"in/{filename}", index=False)


@pytest.fixture
def student_directory(distillation_directory):
    return distillation_directory / "student"


@pytest.fixture
def predict_directory(run_cli, student_directory, scheduler_address):
    """Return a function that predicts from in/ to out/ on the in-process cluster."""

    def predict(*options, model_directory=student_directory, expect_failure=False):
        arguments = [model_directory, "in", "--out", "out", "--scheduler", scheduler_address, *options]
        return run_cli("predict", *arguments, expect_failure=expect_failure)

    return predict


@pytest.fixture
def predict_with_preload(run_cli, student_directory, tmp_path):
    """Return a function that predicts on one worker process, which runs `preload_source` each time that it starts."""

    def predict(preload_source, dask_config=(), expect_failure=False):
        preload_path = tmp_path / "preload.py"
        preload_path.write_text(preload_source)
        with dask.config.set({"distributed.worker.preload": [str(preload_path)], **dict(dask_config)}):
            arguments = [student_directory, "in", "--out", "out", "--workers", 1]
            return run_cli("predict", *arguments, expect_failure=expect_failure)

    return predict


def parse_summary(output):
    """Return the row count, the file count and the count of up-to-date files from the command's summary."""
    row_count, file_count = re.search(r"(\d+) rows in (\d+) files", output).groups()
    up_to_date_match = re.search(r"unsure\. (\d+) file", output)
    return int(row_count), int(file_count), int(up_to_date_match[1]) if up_to_date_match else 0


def assert_outputs_equal_single_file_predictions(run_cli, model_directory):
    for filename in FILENAMES:
        run_cli("predict", model_directory, f"in/{filename}", "--out", f"expected/{filename}")
        assert Path("out", filename).read_bytes() == Path("expected", filename).read_bytes()
    assert sorted(path.name for path in Path("out").iterdir()) == [".vpt", "2027", "a.csv", "b.parquet"]


def test_rerun_recomputes_only_modified_inputs_and_missing_outputs(run_cli, predict_directory, student_directory):
    assert parse_summary(predict_directory()) == (90, 3, 0)
    assert parse_summary(predict_directory()) == (90, 3, 3)
    with Path("in/a.csv").open("a", encoding="utf-8") as file:
        file.write("30,主队绝杀\n")
    Path("out/b.parquet").unlink()
    assert parse_summary(predict_directory()) == (91, 3, 1)
    assert_outputs_equal_single_file_predictions(run_cli, student_directory)


def test_rerun_with_another_model_rewrites_every_output(predict_directory, distillation_directory):
    predict_directory()
    inodes = {filename: Path("out", filename).stat().st_ino for filename in FILENAMES}
    assert parse_summary(predict_directory(model_directory=distillation_directory / "teacher")) == (90, 3, 0)
    assert all(Path("out", filename).stat().st_ino != inode for filename, inode in inodes.items())


def test_record_in_the_released_format_is_resumed(predict_directory, student_directory):
    predict_directory()
    model_digest = compute_model_digest(student_directory)
    options = {"model": None, "digest": model_digest, "changes": [], "text_column": None, "explained": False}
    counts = {"rows": 1, "unsure": 0, "blank": 0, "out_of_scope": 0, "cut": 0}
    record = {
        "sources": hash_values(hash_file(Path("in/a.csv")), None, None, options),
        "output": hash_file(Path("out/a.csv")),
        "counts": {"column": "text", "cut_at": "text.max_characters", "notes": [], **counts},
    }
    Path(f"out/.vpt/finished/{hash_values('a.csv')[:32]}.json").write_text(json.dumps(record))
    assert parse_summary(predict_directory()) == (61, 3, 3)


def test_crash_between_an_output_and_its_record_duplicates_no_rows(
    run_cli, predict_directory, student_directory, monkeypatch
):
    def raise_error(*_):
        raise RuntimeError("simulated crash")

    with monkeypatch.context() as patch:
        patch.setattr(directory_prediction, "write_text", raise_error)
        predict_directory(expect_failure=True)
    assert parse_summary(predict_directory()) == (90, 3, 0)
    assert_outputs_equal_single_file_predictions(run_cli, student_directory)


def test_corrupt_file_is_reported_and_the_others_are_predicted(predict_directory):
    Path("in/b.parquet").write_bytes(b"truncated")
    output = predict_directory(expect_failure=True)
    assert parse_summary(output) == (60, 2, 0)
    assert re.search("b.parquet.*Parquet", output)


def test_modified_output_is_overwritten_only_with_force(predict_directory):
    predict_directory()
    Path("out/a.csv").write_text("corrected")
    assert "--force" in predict_directory(expect_failure=True)
    assert Path("out/a.csv").read_text() == "corrected"
    assert parse_summary(predict_directory("--force")) == (90, 3, 2)


def test_output_directory_inside_the_input_directory_is_rejected(run_cli, student_directory):
    output = run_cli("predict", student_directory, "in", "--out", "in/out", expect_failure=True)
    assert re.search("in/out.*--out", output)
    assert not Path("in/out").exists()


def test_inputs_with_the_same_output_name_are_rejected(predict_directory):
    shutil.copy("in/a.csv", "in/a.txt")
    assert re.search(r"a\.txt.*a\.csv.*a\.csv", predict_directory(expect_failure=True))


def test_file_is_retried_after_its_worker_is_killed_while_writing(run_cli, student_directory, predict_with_preload):
    # This timeout expires while the worker restarts, as the default does if a second kill follows the first by 15 s.
    output = predict_with_preload(
        KILL_WHILE_WRITING.format(condition="not os.path.exists('killed')"),
        {"distributed.deploy.lost-worker-timeout": "10ms"},
    )
    assert parse_summary(output) == (90, 3, 0)
    assert Path("killed").exists()
    assert_outputs_equal_single_file_predictions(run_cli, student_directory)
    assert not list(Path("out").rglob(".partial*"))


def test_only_the_file_that_kills_its_workers_fails(predict_with_preload):
    # b.parquet is the largest file, so it runs first, with the others queued behind it.
    output = predict_with_preload(KILL_WHILE_WRITING.format(condition="path.suffix == '.parquet'"), expect_failure=True)
    assert parse_summary(output)[:2] == (60, 2)
    assert [filename for filename in FILENAMES if filename in output] == ["b.parquet"]


@pytest.mark.parametrize("is_restart", [False, True])
def test_command_fails_if_workers_die_while_starting(predict_with_preload, monkeypatch, is_restart):
    monkeypatch.setattr(client, "WORKER_RESTART_TIMEOUT_SECONDS", 1)
    source = KILL_WHILE_WRITING.format(condition=True) + f"if os.path.exists('killed') == {is_restart}: os._exit(1)"
    assert client.WORKER_START_FAILURE_MESSAGE in predict_with_preload(source, expect_failure=True)
