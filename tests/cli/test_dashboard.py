"""The dashboard, used in headless Chromium as a person would. RIDGE_SCREENSHOTS names a folder for pictures of it."""

import os
from pathlib import Path

import pytest
from browser import CHROMIUM, Browser
from conftest import DATA, TOY
from serving import wait_until

KEY = {"Authorization": "Bearer sesame"}
MARKUP = "<img src=x><b>bold</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


@pytest.fixture(scope="module")
def server(start_server, tmp_path_factory):
    """Beside the toy, a model that is small enough for the default benchmark to take a moment."""
    settings = tmp_path_factory.mktemp("dashboard") / "ridge.conf"
    tiny = f"[{DATA}/tiny/llama/config.json]\nrandom-weights = true\ncontext = 8192\nalias = {MARKUP}\n"
    tiny += f"chat-template = {DATA}/templates/qwen2.5.jinja\ndraft = off\n"
    settings.write_text(f"version = 1\n[{TOY.name}]\ntemperature = 0\n{tiny}")
    with start_server(TOY, "--settings", settings, "--api-key", "sesame") as running:
        yield running


@pytest.fixture(scope="module")
def page(server):
    with Browser() as browser:
        browser.call("Page.navigate", url=server.url)
        browser.wait_for("#login", "API key")
        browser.fill("#key", "“sesame”")  # no header can carry it
        browser.click("#login button")
        assert browser.text("#login") and browser.run("sessionStorage.length") == 0
        for key, selector, words in [("wrong", "#offline", "key is wrong"), ("sesame", "#models", "ready")]:
            assert not browser.text("main")
            browser.fill("#key", key)
            browser.click("#login button")
            browser.wait_for(selector, words)
        yield browser
        urls = [e["params"]["request"]["url"] for e in browser.events if e["method"] == "Network.requestWillBeSent"]
        assert all(url.startswith((server.url, "data:")) for url in urls)
        assert not [event for event in browser.events if event["method"] == "Runtime.exceptionThrown"]
        assert "security" not in {e["params"]["entry"]["source"] for e in browser.events if "entry" in e["params"]}


@pytest.fixture(autouse=True)
def picture(request, page):
    yield
    if folder := os.environ.get("RIDGE_SCREENSHOTS"):
        page.photograph(Path(folder) / f"{request.node.name}.png")


def open_tab(page, name):
    page.click(f'nav a[href="#{name}"]')
    page.wait_for('nav a[aria-current="true"]', name.title())


def say(page, text):
    page.fill("#message", text)
    page.click("#send")
    wait_until(lambda: page.run("!document.getElementById('send').disabled"))


def test_chat_shows_reasoning_and_calls_as_text(page):
    open_tab(page, "chat")
    say(page, f"Repeat this exactly:\n{MARKUP}")
    assert page.text(".assistant .text") == MARKUP
    assert page.text(".reasoning") not in ("", "Reasoning")
    assert page.run("document.querySelectorAll('img, #transcript b').length") == 0
    page.click("#clear")
    page.click("#use-tools")
    say(page, "Weather in Paris and Tokyo")
    assert page.text(".call").replace(" ", "").split() == ['get_weather{"city":"Paris"}', 'get_weather{"city":"Tokyo"}']
    say(page, "sunny")
    say(page, "rainy")
    assert "sunny" in page.text(".assistant .text")


def test_overview_follows_requests_and_the_theme(server, page):
    open_tab(page, "overview")
    body = {"prompt": [5] * 77, "max_tokens": 3, "ignore_eos": True}
    assert server.request("/v1/completions", body, KEY).status == 200
    page.wait_for("#requests tbody tr:first-child", f"/v1/completions\t{TOY.name}\t77\t0")
    assert "tok/s" in page.text("figure:first-child b")
    backgrounds = []
    for theme in ["light", "dark"]:
        page.set_theme(theme)
        backgrounds.append(page.run("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"))
    assert backgrounds[0] > 200 > 50 > backgrounds[1]


def test_a_model_is_loaded_and_unloaded(page):
    open_tab(page, "overview")
    row = "#models tbody tr:last-child"
    assert MARKUP in page.text(row)
    for state in ["ready", "unloaded"]:
        page.click(f"{row} button")
        page.wait_for(row, f"\t{state}\t")


def test_agents_get_the_commands_of_ridge_launch(server, page, ridge):
    open_tab(page, "agents")
    page.wait_for("#commands", "OpenCode")
    for agent in ["claude", "codex", "opencode"]:
        printed = ridge("launch", agent, "--print", "--url", server.url, "--api-key", "sesame").stdout
        assert printed.strip() in page.text("#commands pre")
    assert "sesame" not in page.text("body")
    page.click("#commands button")
    assert page.text("#commands button").startswith("Copied")


def test_the_benchmark_shows_its_report(server, page):
    open_tab(page, "benchmark")
    page.fill("#model", "config.json")
    page.click("#run")
    report = "document.getElementById('report').contentDocument"
    wait_until(lambda: page.run(f"!!{report}.querySelector('svg')") or page.text("#trouble"))
    assert page.text("#verdict") == page.text("#trouble") == ""
    assert "config.json" in page.run(f"{report}.body.innerText")
    assert [server.request("/benchmark/report", None, key).status for key in [KEY, {}]] == [200, 401]
