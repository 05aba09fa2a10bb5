"""A headless Chromium."""

from contextlib import contextmanager

from harness import require_program
from playwright.sync_api import expect, sync_playwright

OFFLINE_BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def open_browser():
    path = require_program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_BROWSER_FLAGS)
