"""End-to-end tests of the labelling page in Chromium."""

import re
from urllib.parse import urlsplit

import openpyxl
import pytest
from playwright.sync_api import expect
from server_process import send_request, spawn_server
from synthetic_data import CLASS_NAMES, make_multilabel_rows, make_single_label_rows

from vpt_pipeline import FewShotClassifier

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 40)
TEXTS[0] += MARKUP
TRUE_LABELS = dict(zip(TEXTS, LABELS, strict=True))


def locate_label_count(page):
    return page.locator("#progress .text-large")


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def label_current_row(page):
    """Press the digit shortcut of the displayed text's true label."""
    page.clock.fast_forward(500)  # past REACTION_TIME_MS, during which input is ignored after a concurrent change
    text = page.locator("#text").text_content()
    label = TRUE_LABELS[text]
    captions = page.locator("#class-buttons button").all_text_contents()
    page.keyboard.press(next(caption[0] for caption in captions if caption.endswith(label)))
    expect(page.locator("#event-summary")).to_have_text(f"Saved: row {TEXTS.index(text) + 2} → {label}")


def label_until_count(page, expected_count):
    """Label rows until the count is reached. Querying a row that was labelled with its cluster does not increase it."""
    while locate_label_count(page).text_content() != str(expected_count):
        label_current_row(page)


def create_classes_from_clusters(page):
    page.get_by_role("button", name="Find groups").click()
    forms = page.locator("#clusters form")
    expect(forms).to_have_count(5)
    page.get_by_label("Groups").fill("4")
    page.get_by_role("button", name="Find groups").click()
    expect(forms).to_have_count(4)
    assert not has_horizontal_overflow(page)
    for remaining_count in (3, 2, 1):  # there are three classes, so the fourth cluster is dropped
        cluster = page.locator("#clusters li:has(form)").first
        cluster.get_by_label("Name").fill(TRUE_LABELS[cluster.locator("label").first.text_content()])
        cluster.get_by_label("Name").press("Enter")
        expect(forms).to_have_count(remaining_count)
    page.get_by_role("button", name="Drop").click()
    expect(locate_label_count(page)).to_have_text("18")


def add_missing_classes(page):
    page.get_by_role("button", name="Classes").click()
    name_inputs = page.locator("#classes").get_by_label("Name")
    expect(name_inputs.first).to_be_visible()
    for name in set(CLASS_NAMES) - {name_input.input_value() for name_input in name_inputs.all()}:
        page.locator("form").get_by_label("Name").fill(name)
        page.keyboard.press("Enter")


def accept_undo_and_skip_row(page):
    while "now labelled" in page.locator("#heading").text_content():
        label_current_row(page)
    expect(page.get_by_role("button", name="Accept:")).to_be_visible()
    text = page.locator("#text").text_content()
    for key, expected_count in (("Enter", 31), ("z", 30)):
        page.keyboard.press(key)
        expect(locate_label_count(page)).to_have_text(str(expected_count))
    expect(page.locator("#text")).to_have_text(text)
    page.keyboard.press("s")
    expect(page.locator("#text")).not_to_have_text(text)


def search_and_accept_in_bulk(page):
    page.get_by_label("Rows to show").select_option("all")
    page.get_by_label("Search").fill("onerror")
    expect(page.locator("#rows .line-clamp")).to_have_text([TEXTS[0]])
    page.get_by_label("Search").fill("")
    page.get_by_label("Rows to show").select_option("predicted")
    expect(page.get_by_text("1 to 50 of 90")).to_be_visible()
    page.get_by_label("Select page").check()
    page.get_by_role("button", name="Accept predictions (50)").click()
    assert not has_horizontal_overflow(page)


def export_table_and_model(page, download_path):
    with page.expect_download(timeout=60_000) as download:
        page.get_by_role("button", name="Export the filled table").click()
    download.value.save_as(download_path)
    page.get_by_role("button", name="Save the model").click()
    expect(page.get_by_text(re.compile("Saved to .*-model"))).to_be_visible()


def test_unlabelled_workbook_is_labelled_and_exported_across_a_server_restart(page, tiny_settings, tmp_path):
    table_path = tmp_path / "工单.xlsx"
    workbook = openpyxl.Workbook()
    for row in [("编号", "内容"), *enumerate(TEXTS)]:
        workbook.active.append(row)
    workbook.save(table_path)
    arguments = ["label", table_path, "--no-browser", *(f"--set={key}={value}" for key, value in tiny_settings.items())]

    with spawn_server(*arguments) as (process, url):
        page.goto(url)
        create_classes_from_clusters(page)
        add_missing_classes(page)
        page.get_by_role("button", name="Label", exact=True).click()
        expect(page.locator("#class-buttons button")).to_have_count(3)
        label_until_count(page, 30)
        process.kill()
        expect(page.get_by_role("alert")).to_contain_text("not responding")

    base_url = url.partition("/?")[0]
    with spawn_server(*arguments, port=urlsplit(url).port) as (_, url):
        expect(page.get_by_role("alert")).to_contain_text("token")
        assert send_request(f"{base_url}/api/state", Host="another.example")[0] == 400
        page.goto(url)
        expect(locate_label_count(page)).to_have_text("30")
        accept_undo_and_skip_row(page)

        other_page = page.context.new_page()
        other_page.goto(f"{base_url}/#browse")
        search_and_accept_in_bulk(other_page)
        expect(page.locator("#bulk-count")).to_contain_text("50")

        page.get_by_label("Show only random rows").check()
        label_until_count(page, 42)
        expect(page.locator("#accuracy")).to_contain_text("random rows")
        export_table_and_model(page, tmp_path / "downloaded.xlsx")
        page.get_by_role("button", name="中文").click()
        expect(page.get_by_role("button", name="保存模型")).to_be_visible()

    header, *rows = openpyxl.load_workbook(tmp_path / "downloaded.xlsx").active.values
    assert header == ("编号", "内容", "label", "confidence", "checked", "filled_as")
    assert sum(label == TRUE_LABELS[text] for _, text, label, *_ in rows) > 110
    assert sum(row[header.index("checked")] == "✓" for row in rows) == 42
    assert FewShotClassifier.load(tmp_path / "工单-model").score(TEXTS, LABELS) > 0.9


def test_multilabel_search_selects_among_a_hundred_classes(page, open_view, create_session):
    classes = [*CLASS_NAMES, MARKUP, *(f"第{number}种业务" for number in range(100))]
    session = open_view(create_session(make_multilabel_rows(4)[0], [], classes, multi_label=True))
    expect(page.locator("#class-buttons button")).to_have_count(10)
    for query in ("87种", "新的类"):
        page.keyboard.press("/")
        page.keyboard.insert_text(query)
        page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(locate_label_count(page)).to_have_text("1")
    page.keyboard.press("0")
    expect(locate_label_count(page)).to_have_text("2")
    assert list(session.state.labels.values()) == ["新的类|第87种业务", "以上都不是"]
    assert not has_horizontal_overflow(page)
