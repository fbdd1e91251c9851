"""Overwrite protection and crash safety of the outputs of every interface."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.cli import cli
from vpt_pipeline.data.corpus import DEMO_PATH

VPT_EXECUTABLE = Path(sys.executable).with_name("vpt")
USER_CONTENT = "Written by the user."
STUDY_DATASETS = ("thucnews10", "toutiao", "news_sentiment", "iflytek", "csldcp", "tnews")
COMMAND_ARGUMENTS = {
    "fit": ["in.csv", "--method", "tfidf"],
    "predict": ["model", "in.csv"],
    "suggest": ["model", "in.csv"],
    "evaluate": ["model", "in.csv"],
    "add-class": ["model", "军事"],
}
OUTPUT_PATHS = ["in.csv", "a.csv", "a.xlsx", "a.html", "link.csv", "model", "other", "other/MODEL_CARD.md", "."]
KILL_AT_RENAME_SCRIPT = """
import itertools, os, sys
from vpt_pipeline.cli import cli
rename_counter, fatal_rename = itertools.count(1), int(sys.argv.pop(1))
def kill_at_rename(event, arguments):
    if event == "os.rename" and next(rename_counter) == fatal_rename:
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_at_rename)
cli()
"""


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tfidf_model(run_cli, tmp_path_factory):
    """Return the directory of a `tfidf` model, which predicts without torch."""
    directory = tmp_path_factory.mktemp("tfidf") / "model"
    run_cli("fit", DEMO_PATH, "--out", directory, "--method", "tfidf")
    return directory


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_until_rename(rename_number, *arguments):
    """Run `vpt` in a subprocess that is killed at its nth rename, and return whether it was killed."""
    process = subprocess.run([sys.executable, "-c", KILL_AT_RENAME_SCRIPT, str(rename_number), *arguments], check=False)
    return process.returncode == -signal.SIGKILL


@pytest.mark.slow
def test_command_overwrites_only_its_own_output_without_force(run_cli, fitted_model_directory, tfidf_model, demo_table):
    demo_table.to_excel("work.xlsx", index=False)
    demo_table.to_csv("train.csv", index=False)
    demo_table[["text"]].add("了").to_csv("new.csv", index=False)
    Path("report.html").write_text(USER_CONTENT)
    shutil.copytree(tfidf_model, "other")
    run_cli("suggest", fitted_model_directory, "new.csv", "--out", "todo.csv")
    for command in (
        ("predict", fitted_model_directory, "new.csv", "--out", "work.xlsx"),
        ("predict", fitted_model_directory, "new.csv", "--out", "train.csv"),
        ("predict", fitted_model_directory, "new.csv", "--out", "todo.csv"),
        ("evaluate", fitted_model_directory, DEMO_PATH),
        ("add-class", fitted_model_directory, "军事", "--out", "other"),
    ):
        original_files = read_all_files()
        assert "--force" in run_cli(*command, expect_failure=True)
        assert read_all_files() == original_files
        run_cli(*command, "--force")
        assert read_all_files() != original_files
        run_cli(*command)


@pytest.mark.slow
def test_edited_output_is_not_overwritten(run_cli, fitted_model_directory, demo_table):
    demo_table[["text"]].add("了").to_csv("pool.csv", index=False)
    command = ("suggest", fitted_model_directory, "pool.csv", "--out", "todo.xlsx")
    for _ in range(2):
        run_cli(*command)
    workbook = openpyxl.load_workbook("todo.xlsx")
    workbook.active["L2"] = "体育"
    workbook.save("todo.xlsx")
    assert "--force" in run_cli(*command, expect_failure=True)
    assert openpyxl.load_workbook("todo.xlsx").active["L2"].value == "体育"


def test_output_is_checked_before_and_after_prediction(run_cli, tfidf_model, monkeypatch):
    original_predict = Model.predict
    calls = []

    def predict_during_user_edit(*arguments):
        calls.append(arguments)
        Path("out.csv").write_text(USER_CONTENT)
        return original_predict(*arguments)

    monkeypatch.setattr(Model, "predict", predict_during_user_edit)
    for _ in range(2):  # the first run fails after predicting, and the second before
        run_cli("predict", tfidf_model, DEMO_PATH, "--out", "out.csv", expect_failure=True)
    assert len(calls) == 1
    assert Path("out.csv").read_text() == USER_CONTENT


def test_locked_output_is_rejected_before_prediction(run_cli, tfidf_model, monkeypatch):
    def open_with_sharing_violation(path, mode="r", *arguments, open_file=Path.open, **options):
        if path.name == "out.xlsx" and mode != "rb":
            raise PermissionError(13, "Permission denied")
        return open_file(path, mode, *arguments, **options)

    run_cli("predict", tfidf_model, DEMO_PATH, "--out", "out.xlsx")
    monkeypatch.setattr(Path, "open", open_with_sharing_violation)
    monkeypatch.setattr(Model, "predict", lambda *_: pytest.fail("Model.predict was called."))
    output = run_cli("predict", tfidf_model, DEMO_PATH, "--out", "out.xlsx", "--force", expect_failure=True)
    assert "out.xlsx: it is open in another program" in output


@pytest.mark.slow
def test_refit_keeps_other_files_in_the_model_directory(run_cli, fitted_model_directory):
    shutil.copytree(fitted_model_directory, "model")
    Path("model/notes.txt").write_text(USER_CONTENT)
    run_cli("add-class", "model", "军事", "--out", "model")
    run_cli("fit", DEMO_PATH, "--out", "model")
    assert Path("model/notes.txt").read_text() == USER_CONTENT


@pytest.mark.parametrize("mode", ["a", "w"], ids=["appended", "replaced"])
def test_refit_requires_force_if_the_model_card_was_edited(run_cli, tfidf_model, mode):
    shutil.copytree(tfidf_model, "model")
    with Path("model/MODEL_CARD.md").open(mode) as card:
        card.write(USER_CONTENT)
    assert "--force" in run_cli("fit", DEMO_PATH, "--out", "model", expect_failure=True)


@pytest.mark.slow
def test_predict_pipeline_requires_force_to_overwrite(run_cli, tfidf_model):
    Path("out.csv").write_text(USER_CONTENT)
    parameters = f"model={tfidf_model},table={DEMO_PATH},out=out.csv"
    assert "force=true" in run_cli("run", "--pipeline=predict", "--params", parameters, expect_failure=True)
    run_cli("run", "--pipeline=predict", "--params", f"{parameters},force=true")
    assert len(pd.read_csv("out.csv")) == 180


@pytest.mark.slow
def test_study_pipeline_requires_force_to_overwrite(run_cli):
    Path("report.html").write_text(USER_CONTENT)
    Path("conf/local").mkdir(parents=True)
    # The demo reader replaces each dataset, so that nothing is downloaded.
    Path("conf/local/datasets.yml").write_text("".join(f"{name}: {{reader: demo}}\n" for name in STUDY_DATASETS))
    parameters = "study.out=.,study.run=false"
    assert "force=true" in run_cli("run", "--pipeline=study", "--params", parameters, expect_failure=True)
    assert Path("report.html").read_text() == USER_CONTENT


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from([*COMMAND_ARGUMENTS, "user", "user"]), st.sampled_from(OUTPUT_PATHS)), max_size=8
    )
)
def test_no_command_modifies_a_file_that_it_did_not_write(tmp_path_factory, tfidf_model, steps):
    with chdir(tmp_path_factory.mktemp("steps")):
        shutil.copytree(tfidf_model, "model")
        Path("in.csv").write_text("text,label\n主队夺冠,体育\n股市大涨,财经\n", "utf-8")
        Path("link.csv").symlink_to("a.csv")
        writers = {path.resolve(): "fit" if path.parent.name == "model" else "user" for path in read_all_files()}
        for actor, output in steps:
            old_files = read_all_files()
            if actor != "user":
                CliRunner().invoke(cli, [actor, *COMMAND_ARGUMENTS[actor], "--out", output], catch_exceptions=False)
            elif Path(output).parent.is_dir():
                edited_path = Path(output, "notes.txt") if Path(output).is_dir() else Path(output)
                with edited_path.open("a") as file:
                    file.write("typed,体育\n")
            new_files = read_all_files()
            # A model that add-class modifies in place remains the output of fit.
            writer = "fit" if (actor, output) == ("add-class", "model") else actor
            for path in old_files | new_files:
                if old_files.get(path) != new_files.get(path):
                    assert actor == "user" or path not in old_files or writers[path.resolve()] == writer
                    writers[path.resolve()] = writer


@pytest.mark.slow
def test_concurrent_saves_to_one_directory_leave_a_consistent_model(demo_table):
    models = [FewShotClassifier("tfidf").fit(demo_table.text[:count], demo_table.label[:count]) for count in (2, 3)]
    with ThreadPoolExecutor(2) as executor:
        for attempt in range(40):
            directory = Path(f"model{attempt // 4}")
            list(executor.map(FewShotClassifier.save, models, [directory] * 2))
            class_count = len(FewShotClassifier.load(directory).classes_)
            assert f"{class_count} classes" in (directory / "MODEL_CARD.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("rename_number", [1, 2, 3, 4])
def test_killed_save_leaves_no_stale_model_card(run_cli, tfidf_model, rename_number):
    shutil.copytree(tfidf_model, "model")
    was_killed = run_until_rename(rename_number, "add-class", "model", "军事", "--out", "model")
    assert was_killed or rename_number == 4
    class_count = len(FewShotClassifier.load("model").classes_)
    card_path = Path("model/MODEL_CARD.md")
    assert not card_path.exists() or f"{class_count} classes" in card_path.read_text("utf-8")
    run_cli("fit", DEMO_PATH, "--out", "model", "--method", "tfidf")
    assert not list(Path().rglob("*partial*"))


@pytest.mark.slow
def test_next_write_removes_the_scratch_directory_of_a_killed_process(run_cli, tfidf_model):
    assert run_until_rename(1, "predict", tfidf_model, DEMO_PATH, "--out", "a.csv")
    run_cli("predict", tfidf_model, DEMO_PATH, "--out", "b.csv")
    assert list(Path().iterdir()) == [Path("b.csv")]


@pytest.mark.slow
@pytest.mark.parametrize(("max_file_size", "output"), [(4000, "out.csv"), (30_000, "out.xlsx"), (4000, "model")])
def test_failed_write_prints_one_line_and_leaves_no_file(tfidf_model, max_file_size, output):
    command = ["fit", DEMO_PATH, "--method", "tfidf"] if output == "model" else ["predict", tfidf_model, DEMO_PATH]
    process = subprocess.run(
        [VPT_EXECUTABLE, *command, "--out", output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.stderr.splitlines() == [f"Error: Cannot write {output}: File too large."]
    assert not list(Path().iterdir())


def test_python_save_requires_force_to_overwrite_the_model_of_another_command(run_cli, tfidf_model):
    run_cli("add-class", tfidf_model, "军事", "--out", "extended")
    with pytest.raises(VptError, match="force=True"):
        FewShotClassifier.load(tfidf_model).save("extended")
    FewShotClassifier.load("extended").add_class("旅游").save("extended")
    FewShotClassifier.load(tfidf_model).save("extended", force=True)
    assert len(FewShotClassifier.load("extended").classes_) == 6
