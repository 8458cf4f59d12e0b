"""The machine's own Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)  # a first page may have to start a helper process

WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("METERBOOK_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, names)), None
    )


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=["--disable-quic", "--disable-gpu"]
        )
        try:
            yield browser
        finally:
            browser.close()


def sign_in(page, url, key):
    page.goto(f"{url}/console")
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")
    page.wait_for_url(f"{url}/console")
