import json
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import transformers

from benchmarks.tables import ROOT, fill_tables, list_doc_pages
from docs.generate_reference import render_pages
from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.benchmark_datasets import READERS
from vpt_pipeline.methods import METHODS

for_each_page = pytest.mark.parametrize("page", list_doc_pages(), ids=lambda page: page.name)


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_result_tables_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert fill_tables(text) == text, "run: make docs"


@for_each_page
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.slow
def test_reference_is_up_to_date():
    for path, text in render_pages().items():
        assert path.read_text("utf-8") == text, "run: make docs"


@pytest.fixture
def write_example(tmp_path, monkeypatch):
    """Return a function that writes a code block of development.md to an importable file."""
    page = (ROOT / "docs" / "development.md").read_text("utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def write_code_block(name, path=None):
        code = re.search(rf"<!-- example: {name} -->\n```\w+\n(.*?)```", page, re.DOTALL)[1]
        (tmp_path / (path or f"{name}.py")).write_text(code, "utf-8")
        return name

    return write_code_block


@pytest.fixture
def example_method(write_example, monkeypatch):
    monkeypatch.setitem(METHODS, "nearest_example", write_example("nearest_example"))
    return "nearest_example"


@pytest.mark.slow
def test_example_method_round_trips_with_an_added_class(example_method, tiny_settings, demo_table):
    texts, labels = demo_table.text[:30].tolist(), demo_table.label[:30].tolist()
    FewShotClassifier(example_method, settings=tiny_settings).fit(texts, labels).add_class("军事").save("model")
    assert FewShotClassifier.load("model").predict([*texts, "军事"]).tolist() == [*labels, "军事"]


@pytest.mark.slow
def test_example_method_runs_in_the_pipeline(example_method, tiny_checkpoints, run_cli):
    run_cli("run", "--params", f"method={example_method},multiview.sentence_encoder={tiny_checkpoints['sentence']}")
    (manifest_path,) = Path("data").rglob("model.json")
    assert json.loads(manifest_path.read_bytes())["settings"]["method"] == example_method


@pytest.mark.slow
def test_example_encoder_applies_max_pooling(write_example, tiny_checkpoints, make_settings):
    checkpoint, texts = tiny_checkpoints["sentence"], ["主队夺冠"]
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(texts, return_tensors="pt").input_ids
    expected = transformers.AutoModel.from_pretrained(checkpoint)(ids).last_hidden_state.amax(dim=1).detach()
    featurizer_class = import_module(write_example("max_pooled")).MaxPooledFeaturizer
    features = featurizer_class(make_settings({"baselines.encoder": checkpoint}))(texts)
    np.testing.assert_allclose(features["maximum"], expected, atol=1e-5)


@pytest.mark.slow
def test_example_dataset_runs_in_the_pipeline(write_example, demo_table, run_cli, monkeypatch):
    monkeypatch.setitem(READERS, "reviews", import_module(write_example("reviews")).read_reviews)
    for directory in ("conf/local", "raw/reviews"):
        Path(directory).mkdir(parents=True)
    write_example("reviews_entry", "conf/local/datasets.yml")
    lines = "__label__" + demo_table.label + " " + demo_table.text
    Path("raw/reviews/reviews.txt").write_text("\n".join(lines), "utf-8")
    run_cli("run", "--params", "dataset=reviews,data_dir=raw,method=tfidf")
    (manifest_path,) = Path("data").rglob("model.json")
    assert json.loads(manifest_path.read_bytes())["facts"]["rows"] == dict.fromkeys(demo_table.label, 4)
