"""Token authentication of the server of `vpt label`."""

import re
import stat
import webbrowser
from pathlib import Path

import pytest
from playwright.sync_api import expect
from server_process import send_request
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline.labelling.session import LabellingSession
from vpt_pipeline.web import server
from vpt_pipeline.web.labelling_app import create_labelling_app

pytestmark = pytest.mark.slow


def test_every_api_route_requires_the_token(create_session, start_server):
    app = create_labelling_app(create_session(), "secret")
    base_url = start_server(app)
    methods_by_path = app.openapi()["paths"]
    assert {"/api/state", "/api/events", "/api/filled-table"} <= methods_by_path.keys()
    for path, methods in methods_by_path.items():
        url = base_url + path.format(artifact="table")
        body = {"do": "undo"} if "post" in methods else None
        statuses = [send_request(url, body, **headers)[0] for headers in ({}, {"Authorization": "Bearer sécret"})]
        assert statuses == [401, 401], path
    _, state = send_request(f"{base_url}/api/state", Authorization="Bearer secret")
    assert state["exports"] == {}


def test_token_is_stored_per_port_without_cookies(page, create_session, start_server):
    session = create_session()
    first_url, second_url = (start_server(create_labelling_app(session, token)) for token in ("one", "two"))
    page.goto(first_url)
    expect(page.get_by_role("alert")).to_contain_text("token")
    expect(page.locator("#text")).to_have_count(0)

    other_page = page.context.new_page()
    for url in (
        f"{first_url}/?token=one",
        f"{second_url}/?token=two",
        first_url,
        f"{first_url}/?token=outdated",
        second_url,
    ):
        other_page.goto(url)
        expect(other_page.locator("#text")).to_be_visible()
        assert "token" not in other_page.url
    page.clock.fast_forward(1000)
    expect(page.locator("#text")).to_be_visible()
    assert page.context.cookies() == []


def test_label_command_opens_browser_through_a_private_redirect_file(
    page, run_cli, tiny_settings, start_server, tmp_path, monkeypatch
):
    opened_urls = []
    tokens = []

    def serve_and_open_page(app, listener, on_startup):
        on_startup()
        redirect_path = Path.from_uri(opened_urls[-1])
        assert stat.S_IMODE(redirect_path.parent.stat().st_mode) == 0o700
        start_server(app, listener.dup())
        page.goto(opened_urls[-1])
        expect(page.locator("#text")).to_be_visible()
        tokens.append(page.evaluate("localStorage.token"))

    monkeypatch.setattr(webbrowser, "open", opened_urls.append)
    monkeypatch.setattr(server, "run_server", serve_and_open_page)
    monkeypatch.setattr(LabellingSession, "start", lambda session: None)
    monkeypatch.setenv("DISPLAY", ":0")
    table_path = tmp_path / "in.csv"
    table_path.write_text("\n".join(make_single_label_rows(CLASS_NAMES, 4)[0]), "utf-8")
    setting_options = [f"--set={key}={value}" for key, value in tiny_settings.items()]
    for _ in range(2):
        output = run_cli("label", table_path, "--port=0", *setting_options)
        assert re.findall(r"\?token=(\S+)", output) == tokens[-1:]
        assert tokens[-1] not in opened_urls[-1]
        assert not Path.from_uri(opened_urls[-1]).exists()
    assert tokens[0] != tokens[1]
    assert re.search(r"header.*--text-column", output)  # the table has no header row
