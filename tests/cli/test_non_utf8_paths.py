"""File names that are GBK bytes, as after unpacking an archive from Chinese Windows on Linux."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from distributed import LocalCluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode file names")
GBK_NAME = os.fsdecode("数据".encode("gbk"))


@pytest.fixture(autouse=True)
def _copy_training_table(distillation_directory, tmp_path):
    shutil.copy(distillation_directory / "train.csv", tmp_path / f"{GBK_NAME}.csv")


@pytest.mark.slow
def test_fit_track_and_evaluate_accept_non_utf8_paths(run_cli):
    Path(f"{GBK_NAME}.txt").write_text("体育\n财经\n", "utf-8")
    run_cli("fit", f"{GBK_NAME}.csv", "--method=tfidf", f"--classes={GBK_NAME}.txt", f"--out={GBK_NAME}", "--track")
    run_cli("evaluate", GBK_NAME, f"{GBK_NAME}.csv", f"--out={GBK_NAME}.html")
    assert "体育" in Path(f"{GBK_NAME}.html").read_text("utf-8")


@pytest.mark.slow
def test_directory_prediction_accepts_non_utf8_paths(run_cli, student_directory):
    Path("in").mkdir()
    Path(f"in/{GBK_NAME}.csv").write_bytes(Path(f"{GBK_NAME}.csv").read_text("utf-8-sig").encode("gbk"))
    with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        run_cli("predict", student_directory, "in", "--out=out", f"--scheduler={cluster.scheduler_address}")
    assert "prediction" in Path(f"out/{GBK_NAME}.csv").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["run", f"--params=dataset={GBK_NAME}.csv"], ["compare", f"{GBK_NAME}.csv", "--out=out"]]
)
def test_pipelines_reject_a_non_utf8_path_by_name(run_cli, arguments):
    assert "????.csv" in run_cli(*arguments, expect_failure=True)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_binary_formats_round_trip_through_non_utf8_paths(run_cli, distillation_directory, student_directory, suffix):
    run_cli("predict", student_directory, f"{GBK_NAME}.csv", f"--out={GBK_NAME}{suffix}")
    run_cli("predict", student_directory, f"{GBK_NAME}{suffix}", "--out=out.csv")
    expected_texts = pd.read_csv(distillation_directory / "train.csv")["text"].tolist()
    assert pd.read_csv("out.csv")["text"].tolist() == expected_texts
