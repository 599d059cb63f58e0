"""Chromium, kept from reaching anything but this machine. A test module names this in `pytest_plugins`."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.tools import program

# Playwright adds --no-sandbox itself.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"width": 360, "height": 640}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, its thread cannot start another event loop."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    """A phone's screen. The test fails on an outside request, a script's error, or a page wider than the screen."""
    context, faults = browser.new_context(viewport=PHONE), []

    def block(route):
        faults.append(route.request.url)
        route.abort()

    context.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), block)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    context.close()
    assert faults == []
    assert width <= PHONE["width"]
