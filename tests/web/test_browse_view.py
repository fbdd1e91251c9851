"""The Browse and Discover views, the status panel and the exports, in Chromium."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline.labelling.deduplicated_table import get_text_key
from vpt_pipeline.labelling.label_state import LabelEvent
from vpt_pipeline.web.labelling_app import EXPORTERS

pytestmark = pytest.mark.slow

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 40)


def select_all_rows(page):
    expect(page.locator("#rows .line-clamp")).to_have_count(50)
    page.get_by_label("Select page").check()


def download_table(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Export the filled table").click()
    assert download.value.suggested_filename == "in-filled.csv"
    return pd.read_csv(download.value.path())


def test_selecting_a_target_class_sends_no_event_until_applied(page, open_view, create_session):
    session = open_view(create_session(), "browse")
    select_all_rows(page)
    for _ in range(2):
        page.get_by_label("Label as…").press("ArrowDown")
    page.get_by_role("button", name="Apply (50)").dblclick()
    expect(page.locator("#event-summary")).to_have_text("Saved: labels on 50 rows")
    (event,) = session.state.applied_events
    assert (len(event.rows), set(event.rows.values()), event.source) == (50, {"美食"}, None)


def test_bulk_accept_keeps_a_concurrent_human_label(page, open_view, create_session):
    session = open_view(create_session(), "browse")
    select_all_rows(page)
    key = get_text_key(page.locator(".line-clamp").first.text_content())
    session.apply_event(LabelEvent(do="label", rows={key: session.task.other}))
    page.get_by_role("button", name="Accept predictions (50)").click()
    expect(page.locator("#event-summary")).to_have_text(re.compile(r"bulk \(49\).*meanwhile: 1"))
    expect(page.locator("#progress")).to_contain_text(re.compile("13 of 120.*and 49 accepted in bulk"))
    assert (len(session.state.bulk_keys), session.state.labels[key]) == (49, session.task.other)
    for kind, row_count, bulk_count in (("bulk", 49, 49), ("labelled", 13, 0)):
        page.get_by_label("Rows to show").select_option(kind)
        expect(page.locator("#rows .line-clamp")).to_have_count(row_count)
        expect(page.locator("#rows .tag.bulk")).to_have_count(bulk_count)


def test_rows_sort_by_confidence_and_editing_restores_scroll_position(page, open_view, create_session):
    session = open_view(create_session(), "browse")
    unlabelled_indices = [index for index, key in enumerate(session.keys) if key not in session.state.labels]
    confidences = {
        session.entries[index].text: session.pool_predictions.predictions.confidence[index]
        for index in unlabelled_indices
    }
    expected = sorted(confidences, key=confidences.get)
    page.get_by_label("Sort order").select_option("least_confident")
    expect(page.locator(".line-clamp")).to_have_text(expected[:50])
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".line-clamp")).to_have_text(expected[50:100])

    item = page.locator("#rows li").nth(30)
    item.get_by_role("checkbox").check()
    expect(page.get_by_role("button", name="Accept predictions (1)")).to_be_in_viewport(ratio=1)
    position = item.bounding_box()
    item.get_by_role("button", name="Edit").click()
    expect(page.locator("#text")).to_be_in_viewport(ratio=1)
    page.keyboard.press("1")
    expect(page.locator(".line-clamp")).to_have_text(expected[50:80] + expected[81:101])
    assert item.bounding_box() == position


def test_double_click_accepts_one_cluster_and_further_accepts_are_queued(page, open_view, create_session):
    session = open_view(create_session(labels=[]), "discover")
    forms = page.locator("#clusters form")
    expect(forms).to_have_count(5)
    page.get_by_role("button", name="Accept").first.dblclick(delay=150)
    expect(page.locator("#progress .text-large")).to_have_text("6")
    with session.lock:
        for _ in range(2):
            page.get_by_role("button", name="Accept").first.click()
    expect(page.locator("#clusters").get_by_text("Accepted:")).to_have_count(3)
    assert [event.source for event in session.state.applied_events] == [None] * 3
    page.get_by_role("button", name="Undo").click()
    expect(forms).to_have_count(3)


def test_orphaned_and_conflicting_labels_are_shown(page, open_view, create_session):
    session = create_session(TEXTS, LABELS[:12])
    session.apply_event(LabelEvent(do="label", rows={session.keys[session.select_next_row()[0]]: "体育"}))
    edited_text = session.entries[session.index_by_key[next(iter(session.state.page_labelled_keys))]].text
    session.close()
    texts = [TEXTS[0], *(text + "！真的" if text == edited_text else text for text in TEXTS)]
    session = open_view(create_session(texts, ["财经", *LABELS[:12]]))
    expect(page.locator("#notices p")).to_have_text([re.compile("edited or deleted.*: 1"), re.compile("labels: 1")])

    page.get_by_role("button", name="Review").click()
    expect(page.locator("#rows .conflict")).to_have_text(["conflicting labels: 财经 (row 2), 体育 (row 3)"])
    page.get_by_role("button", name="Edit").click()
    page.locator("#class-buttons").get_by_role("button", name="体育").click()
    expect(page.locator("#notices p")).to_have_count(1)
    assert download_table(page).label[:2].tolist() == ["体育", "体育"]


def test_interval_on_typed_labels_states_the_random_sample_assumption(page, open_view, create_session):
    session = create_session()
    session.update_metrics(session.build_training_set())
    open_view(session)
    expect(page.locator("#accuracy")).to_contain_text("if your 12 rows are a random sample")


def test_majority_baseline_is_shown_in_both_languages(page, open_view, create_session):
    texts, labels = make_single_label_rows(CLASS_NAMES[:2], 12)
    labels = [label if label == CLASS_NAMES[0] or index < 8 else "" for index, label in enumerate(labels)]
    session = create_session(texts, labels)
    session.update_metrics(session.build_training_set())
    open_view(session)
    expect(page.locator("#majority-baseline")).to_have_text(re.compile("Majority baseline.* 75%"))
    page.get_by_role("button", name="中文").click()
    expect(page.locator("#majority-baseline")).to_have_text(re.compile("多数类基线.* 75%"))


def test_missing_header_row_shows_a_notice(page, open_view, create_session, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("\n".join(["案情", *TEXTS[:20]]), "utf-8")
    open_view(create_session([], path=path))
    expect(page.locator("#notices")).to_contain_text("first row (“案情”) is data")


def test_binary_export_rereads_the_table_and_is_later_marked_outdated(page, open_view, create_session, tmp_path):
    session = open_view(create_session(TEXTS, ["体育"]))
    expect(page.get_by_role("button", name="Export the filled table")).to_be_disabled()
    expect(page.locator("#export-hint")).to_contain_text("one class and")
    page.keyboard.press("0")
    expect(page.locator("#progress .text-large")).to_have_text("2")
    session.refit()
    write_labelled_csv(tmp_path / "in.csv", [*TEXTS, "主队绝杀"], ["体育", *[""] * 120])
    table = download_table(page)
    assert (len(table), set(table.label)) == (121, {"体育", session.task.other})

    expect(page.get_by_text("Saved to")).to_be_visible()
    page.keyboard.press("1")
    expect(page.get_by_text("does not have your latest changes")).to_be_visible()


@pytest.mark.parametrize("locale", ["zh-CN"])
def test_untranslated_errors_are_wrapped_in_a_chinese_message(page, open_view, create_session, monkeypatch):
    monkeypatch.setitem(EXPORTERS, "model", lambda session: 1 / 0)
    session = create_session()
    session.background_errors = {"fitting": MemoryError("out of memory")}
    open_view(session, "discover")
    expect(page.locator("#progress .alert")).to_have_text(re.compile("模型出错.*out of memory"))
    page.get_by_role("button", name="保存模型").click()
    expect(page.get_by_text(re.compile("导出失败.*division by zero"))).to_be_visible()


@pytest.mark.parametrize("locale", ["zh-CN"])
def test_validation_errors_are_shown_in_chinese(page, open_view, create_session):
    open_view(create_session(lost_share=0), "discover")
    page.get_by_label("显示哪些行").select_option("true")
    for cluster_count, message in (("1", "2 至 200"), ("2", "至少需要 10 条")):
        page.get_by_label("组数").fill(cluster_count)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)

    page.get_by_role("button", name="类别", exact=True).click()
    page.locator("form").get_by_label("名称").evaluate("input => input.value = 'x'.repeat(101)")
    page.get_by_role("button", name="添加").click()
    expect(page.get_by_role("alert")).to_have_text(re.compile("^[^a-z]*100 个字符[^a-z]*$"))
