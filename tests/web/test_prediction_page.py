"""The page of `vpt serve`, and the message catalog of both pages."""

import re
from typing import get_args

import pytest
from playwright.sync_api import expect
from synthetic_data import make_multilabel_rows, write_labelled_csv

from vpt_pipeline.classifier.explanation import explain_predictions
from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.web.labelling_app import EXPORTERS, RowKind, RowOrder
from vpt_pipeline.web.prediction_app import create_prediction_app
from vpt_pipeline.web.server import STATIC_DIRECTORY

pytestmark = pytest.mark.slow

TEXT = "主队头球绝杀冠军"
CHINESE_CHARACTER = re.compile("[一-鿿]")
PLACEHOLDER = re.compile(r"\{\d\}")


@pytest.fixture
def served_model(page, start_server, distillation_directory):
    """Serve a model, open its page in `page`, and return the model."""
    model = load_model(distillation_directory / "student")
    page.goto(start_server(create_prediction_app(model)))
    return model


def classify_text(page, text):
    page.locator("textarea").fill(text)
    page.keyboard.press("Enter")


def test_prediction_is_explained_and_cleared_when_the_text_changes(page, served_model):
    classify_text(page, TEXT)
    expect(page.locator(".text-large")).to_have_text("体育")
    expect(page.locator("#explanation li")).to_have_text(explain_predictions(served_model, [TEXT])[0])
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    classify_text(page, " ")
    expect(page.locator(".text-large")).to_have_count(0)


def test_out_of_scope_text_shows_no_probabilities(page, served_model):
    classify_text(page, "12345")
    expect(page.locator(".text-large")).to_have_text("Out of scope")
    expect(page.locator("#result")).not_to_contain_text("%")


def test_page_links_to_the_api_reference(page, served_model):
    page.get_by_role("link").click()
    expect(page.get_by_text("/predict").first).to_be_visible()


def test_multilabel_prediction_is_shown_as_a_list(page, start_server, run_cli, tmp_path):
    texts, label_sets = make_multilabel_rows(6)
    write_labelled_csv(tmp_path / "in.csv", texts, map("|".join, label_sets))
    run_cli("fit", tmp_path / "in.csv", "--multi-label", "--out", tmp_path / "model")
    page.goto(start_server(create_prediction_app(load_model(tmp_path / "model"))))
    classify_text(page, texts[3])
    expect(page.locator("#labels li")).to_have_count(2)
    assert set(page.locator("#labels li").all_text_contents()) == set(label_sets[3])
    expect(page.locator("#result")).not_to_contain_text("|")


@pytest.mark.parametrize("locale", ["zh-CN"])
def test_each_error_status_has_a_distinct_chinese_message(page, served_model):
    statuses = [400, 408, 413, 500, 503]
    messages = set()
    for status in statuses:
        page.route("**/predict", lambda route, _, status=status: route.fulfill(status=status, json={"detail": "No."}))
        classify_text(page, f"{TEXT}{status}")
        expect(page.get_by_role("alert")).to_have_text(re.compile("^[^A-Za-z]+$"))
        messages.add(page.get_by_role("alert").text_content())
    assert len(messages) == len(statuses)


def test_message_catalog_is_bilingual_and_matches_the_scripts(page, served_model):
    messages = page.evaluate("import('/static/messages.js').then((module) => module.MESSAGES)")
    for message_id, (english, chinese) in messages.items():
        assert not CHINESE_CHARACTER.search(english), message_id
        assert CHINESE_CHARACTER.search(chinese), message_id
        assert set(PLACEHOLDER.findall(english)) == set(PLACEHOLDER.findall(chinese)), message_id

    source = "".join(path.read_text("utf-8") for path in STATIC_DIRECTORY.glob("*.js") if path.name != "messages.js")
    values_by_prefix = {"kind": get_args(RowKind), "order": get_args(RowOrder), "export": EXPORTERS}
    computed_ids = {f"{prefix}_{value}" for prefix, values in values_by_prefix.items() for value in values}
    assert {*re.findall(r'getMessage\("(\w+)"', source), *computed_ids} <= messages.keys()
    assert messages.keys() <= {*re.findall(r'"(\w+)"', source), *computed_ids}
