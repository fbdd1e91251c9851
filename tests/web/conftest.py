"""Fixtures for Chromium and for in-process servers, whose session a test can read and modify directly."""

import shutil
import threading
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline.labelling.session import LabellingSession
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.label_column import read_fillable_table
from vpt_pipeline.web.labelling_app import create_labelling_app
from vpt_pipeline.web.server import LOOPBACK_HOST, get_base_url, open_listener

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")  # while Playwright's event loop runs, no other test can start one
def browser():
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def locale():
    return "en-GB"


@pytest.fixture
def page(browser, locale):
    """Yield a page that is 390 px wide, and fail on any script error or external request.

    `page.clock.fast_forward(1000)` triggers the page's next poll.
    """
    script_errors = []
    requested_hosts = set()
    context = browser.new_context(viewport={"width": 390, "height": 700}, locale=locale)
    context.on("weberror", lambda web_error: script_errors.append(web_error.error))
    context.on("request", lambda request: requested_hosts.add(urlsplit(request.url.removeprefix("blob:")).hostname))
    context.clock.install()
    yield context.new_page()
    context.close()
    assert script_errors == []
    assert requested_hosts - {None} == {LOOPBACK_HOST}  # a file: URL has no host


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(exit_stack):
    """Return a function that serves an app on a free loopback port until the test ends, and returns its URL."""

    def start(app, listener=None):
        listener = exit_stack.enter_context(listener or open_listener(LOOPBACK_HOST, 0))
        base_url = get_base_url(listener)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(setattr, server, "should_exit", True)
        return base_url

    return start


@pytest.fixture
def create_session(tmp_path, make_settings, exit_stack):
    """Return a function that creates a fitted session, by default of 120 texts with the first 12 labelled.

    The session has no background threads, so it is refitted only when the test calls `refit`.
    """

    def create(texts=None, labels=None, classes=(), path=None, **task):
        if texts is None:
            texts, true_labels = make_single_label_rows(CLASS_NAMES, 40)
            labels = true_labels[:12] if labels is None else labels
        if path is None:
            path = tmp_path / "in.csv"
            write_labelled_csv(path, texts, [*labels, *[""] * (len(texts) - len(labels))])
        source_table = read_fillable_table(TableFile(path), None, None, task.get("multi_label", False))
        settings = make_settings(method="multiview", task=task)
        session = LabellingSession(source_table, settings, dict.fromkeys(classes, ""), path.with_suffix(".jsonl"))
        exit_stack.enter_context(closing(session))
        session.active_learner.encode_next_batch()
        session.refit()
        session.is_model_current = True
        return session

    return create


@pytest.fixture
def open_view(page, start_server):
    """Return a function that serves a session, opens one of its views in `page`, and returns the session."""

    def open_in_page(session, view_name="label"):
        page.goto(f"{start_server(create_labelling_app(session, 'secret'))}/?token=secret#{view_name}")
        expect(page.locator("#progress .text-large")).to_be_visible()
        return session

    return open_in_page
