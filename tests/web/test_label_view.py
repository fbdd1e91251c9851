"""The Label and Classes views in Chromium: input handling, request ordering and concurrent edits."""

from itertools import product

import pytest
from playwright.sync_api import expect
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline.labelling.label_state import DescribeEvent, LabelEvent, RemoveEvent, RenameEvent

pytestmark = pytest.mark.slow


def get_page_labels(session):
    """Return the labels that events have assigned, in order."""
    return [label for key, label in session.state.labels.items() if key in session.state.page_labelled_keys]


def get_button_class_names(page):
    """Return the class buttons' captions without their shortcut digits."""
    return [text[1:] for text in page.locator("#class-buttons button").all_text_contents()]


def expect_label_count(page, count):
    expect(page.locator("#progress .text-large")).to_have_text(str(count))


def switch_view(page, name):
    page.locator(f"nav button[name={name}]").click()
    expect(page.locator(f"nav button[name={name}]")).to_have_attribute("aria-current", "true")


def apply_event_and_poll(page, session, event):
    """Simulate an event from another browser tab."""
    session.apply_event(event)
    page.clock.fast_forward(1000)


def test_digit_shortcuts_are_restored_after_a_search(page, open_view, create_session):
    session = open_view(create_session())
    classes = get_button_class_names(page)
    close_actions = [lambda: page.keyboard.press("Escape"), page.locator("#text").click]
    for expected_count, (query, close_search) in enumerate(product(["xyz", classes[2]], close_actions), 13):
        page.keyboard.press("/")
        page.keyboard.insert_text(query)
        close_search()
        page.keyboard.press("1")
        expect_label_count(page, expected_count)
    assert get_page_labels(session) == [classes[0]] * 4
    assert list(session.state.classes) == classes


def test_empty_search_key_repeat_and_double_click_store_no_extra_label(page, open_view, create_session):
    session = open_view(create_session())
    classes = get_button_class_names(page)
    page.keyboard.press("/")
    page.keyboard.press("Enter")
    page.keyboard.down("2")
    expect_label_count(page, 13)
    page.keyboard.down("2")  # auto-repeat
    page.keyboard.up("2")
    page.locator("#class-buttons button").last.dblclick(delay=150)
    expect_label_count(page, 14)
    assert get_page_labels(session) == classes[1:]


def test_second_label_is_rejected_while_saving(page, open_view, create_session):
    session = open_view(create_session())
    with session.lock:  # blocks the request on the server
        for key in "12":
            page.keyboard.press(key)
        expect(page.get_by_role("alert")).to_contain_text("not applied")
    expect_label_count(page, 13)
    assert get_page_labels(session) == get_button_class_names(page)[:1]


def test_undo_is_queued_while_saving(page, open_view, create_session):
    session = open_view(create_session())
    text = page.locator("#text").text_content()
    with session.lock:
        for key in "3z":
            page.keyboard.press(key)
    expect(page.locator("#event-summary")).to_contain_text("Undone: row")
    expect(page.locator("#text")).to_have_text(text)
    assert (session.version, len(get_page_labels(session))) == (2, 0)


def test_undo_queued_after_a_rejected_event_is_cancelled(page, open_view, create_session):
    session = open_view(create_session(classes=["军事"]))
    page.keyboard.press("1")
    expect_label_count(page, 13)
    with session.lock:
        page.keyboard.press("4")
        page.keyboard.press("z")
        session.apply_event(RemoveEvent(do="remove", name="军事"))
    expect(page.get_by_role("alert")).to_contain_text("nothing was undone")
    assert (session.version, list(session.state.classes)) == (2, sorted(CLASS_NAMES))


def test_key_press_just_after_a_concurrent_row_change_is_rejected(page, open_view, create_session):
    session = open_view(create_session())
    text = page.locator("#text").text_content()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    session.apply_event(LabelEvent(do="label", rows={session.keys[session.select_next_row()[0]]: "体育"}))
    while page.locator("#text").text_content() == text:
        page.clock.run_for(100)
    page.keyboard.press("2")
    expect(page.get_by_role("alert")).to_contain_text("Another tab")
    page.clock.run_for(600)
    page.keyboard.press("3")
    expect_label_count(page, 14)
    assert get_page_labels(session) == ["体育", get_button_class_names(page)[2]]


def test_digit_shortcuts_are_stable_when_the_first_prediction_arrives(page, open_view, create_session):
    session = create_session(classes=[f"第{number}种业务" for number in range(12)])
    pool_predictions = session.pool_predictions
    session.pool_predictions = None
    open_view(session)
    classes = get_button_class_names(page)
    session.pool_predictions = pool_predictions
    page.clock.fast_forward(1000)
    expect(page.get_by_role("button", name="Accept:")).to_be_visible()
    assert get_button_class_names(page) == classes


def test_default_label_is_never_an_in_sample_prediction(page, open_view, create_session):
    texts, labels = make_single_label_rows(CLASS_NAMES, 12)
    session = open_view(create_session(texts, ["财经", *labels[1:30]]), "browse")
    page.get_by_label("Rows to show").select_option("label_issue")
    expect(page.locator("#rows .line-clamp")).to_have_text([texts[0]])
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_role("button", name="Accept:")).to_have_text("↵Accept: 体育")
    page.keyboard.press("Enter")
    expect(page.locator("#rows")).to_be_visible()
    assert get_page_labels(session) == ["体育"]

    switch_view(page, "label")
    page.keyboard.press("1")
    expect_label_count(page, 31)
    session.refit()
    page.keyboard.press("z")
    expect_label_count(page, 30)
    expect(page.get_by_role("button", name="Accept:")).to_be_hidden()


def test_multilabel_selection_tracks_local_and_concurrent_renames(page, open_view, create_session):
    session = open_view(create_session(multi_label=True))
    selected = page.locator("#class-buttons [aria-pressed=true]")
    text = page.locator("#text").text_content()
    for button in page.locator("#class-buttons [aria-pressed=false]").element_handles():
        page.keyboard.press(button.text_content()[0])
    expect(selected).to_have_count(3)

    switch_view(page, "classes")
    page.locator("#classes").get_by_label("Name").first.fill("运动")
    switch_view(page, "label")
    expect(selected.first).to_contain_text("运动")
    apply_event_and_poll(page, session, RenameEvent(do="rename", name="美食", to="餐饮"))
    expect(selected.nth(1)).to_contain_text("餐饮")
    apply_event_and_poll(page, session, RenameEvent(do="rename", name="财经", to="金融"))
    expect(selected.last).to_contain_text("金融")
    page.keyboard.press("z")
    expect(selected.last).to_contain_text("财经")
    expect(page.locator("#text")).to_have_text(text)
    page.keyboard.press("Enter")
    expect_label_count(page, 13)
    assert set(get_page_labels(session)[0].split("|")) == set(session.state.classes) == {"运动", "餐饮", "财经"}


def test_reused_class_name_does_not_redirect_selection_or_edits(page, open_view, create_session):
    session = open_view(create_session(labels=[], classes=CLASS_NAMES, multi_label=True))
    page.keyboard.press("1")
    switch_view(page, "classes")
    items = page.locator("#classes li")
    for index, field, value in ((0, "Name", "运动"), (1, "Name", "体育"), (0, "Description", "比赛")):
        version = session.version
        items.nth(index).get_by_label(field).fill(value)
        with page.expect_response("**/api/events*"):
            page.keyboard.press("Enter")
        assert session.version == version + 1
    switch_view(page, "label")
    page.keyboard.press("Enter")
    expect_label_count(page, 1)
    assert (get_page_labels(session), session.state.classes["运动"]) == (["运动"], "比赛")


def test_class_edits_are_queued_while_saving(page, open_view, create_session):
    session = open_view(create_session(), "classes")
    with session.lock:
        page.locator("#classes").get_by_label("Description").last.fill("股票")
        for name in ("军事", "科技"):
            page.locator("form").get_by_label("Name").fill(name)
            page.keyboard.press("Enter")
    expect(page.locator("#classes li")).to_have_count(5)
    assert session.state.classes == {"体育": "", "美食": "", "财经": "股票", "军事": "", "科技": ""}


def test_describing_a_concurrently_renamed_class_is_rejected(page, open_view, create_session):
    session = open_view(create_session(), "classes")
    page.locator("#classes").get_by_label("Description").first.fill("比赛")
    with session.lock:
        page.keyboard.press("Enter")
        session.apply_event(RenameEvent(do="rename", name="体育", to="运动"))
    expect(page.get_by_role("alert")).to_contain_text("another tab")
    assert "体育" not in session.state.classes


@pytest.mark.parametrize("locale", ["zh-CN"])
def test_new_class_names_are_normalized_and_validated_in_chinese(page, open_view, create_session):
    session = create_session(levels=True)
    session.apply_event(DescribeEvent(do="describe", name="Refund", description="退款"))
    open_view(session, "classes")
    for name, message in [("refund", "已存在"), ("甲|乙", "不能包含"), (" ", "请输入"), ("Refund", "已存在")]:
        page.locator("form").get_by_label("名称").fill(name)
        page.locator("form").get_by_label("描述").fill("其他描述")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.locator("form").get_by_label("名称").fill("医学／药学")
    page.keyboard.press("Enter")
    expect(page.locator("#classes li")).to_have_count(5)
    assert list(session.state.classes.items())[3:] == [("Refund", "退款"), ("医学/药学", "其他描述")]


def test_case_insensitive_merge_is_confirmed_and_its_undo_is_summarized(page, open_view, create_session):
    session = open_view(create_session(classes=["Sports"]), "classes")
    dialog_messages = []

    def accept_dialog(dialog):
        dialog_messages.append(dialog.message)
        dialog.accept()

    page.on("dialog", accept_dialog)
    page.locator("#classes").get_by_label("Name").first.fill("SPORTS")
    page.keyboard.press("Enter")
    expect(page.locator("#classes li")).to_have_count(3)
    switch_view(page, "label")
    page.keyboard.press("z")
    expect(page.locator("#event-summary")).to_have_text("Undone: 体育 merged into Sports")
    assert dialog_messages == ["Merge 体育 into Sports?"]
    assert "体育" in session.state.classes
    apply_event_and_poll(page, session, RenameEvent(do="rename", name="体育", to="Sports"))
    expect(page.locator("#event-summary")).to_be_empty()


def test_narrow_layout_scrolls_to_next_text_and_keeps_search_input_fixed(page, open_view, create_session):
    texts, labels = make_single_label_rows(CLASS_NAMES, 6)
    open_view(create_session([text * 40 for text in texts], labels[:6], [f"第{number}种业务" for number in range(12)]))
    page.get_by_role("button", name="None of these").evaluate("button => button.scrollIntoView()")
    page.get_by_role("button", name="None of these").click()
    expect_label_count(page, 7)
    expect(page.locator("#text")).to_be_in_viewport(ratio=1)

    search = page.get_by_label("Find or add")
    search.click()
    position = search.bounding_box()
    for character in "第1x":
        page.keyboard.insert_text(character)
        assert search.bounding_box() == position


def test_narrow_layout_has_44_px_touch_targets_and_no_overflow(page, open_view, create_session):
    open_view(create_session(labels=[]))
    selectors = {"label": "#text", "browse": "#rows .line-clamp", "classes": "form", "discover": "#clusters form"}
    for view_name, selector in selectors.items():
        switch_view(page, view_name)
        expect(page.locator(selector).first).to_be_visible()
        controls = page.locator("button, select, label, input:not([type=checkbox])").filter(visible=True)
        assert min(controls.evaluate_all("controls => controls.map((control) => control.offsetHeight)")) >= 44
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
