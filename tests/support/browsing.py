"""The machine's own Chromium, driven by Playwright."""

import csv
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


def downloaded(page, name):
    """The rows of the page's table of that name, from its link, with the header first."""
    with page.expect_download() as started:
        page.locator(f'a[href$="download={name}"]').first.click()
    with started.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def fits_a_phone(page):
    """Also with text half as large again."""
    size = page.viewport_size
    page.set_viewport_size(PHONE)
    page.evaluate("document.documentElement.style.fontSize = '150%'")
    width = page.evaluate("document.documentElement.scrollWidth")
    page.evaluate("document.documentElement.style.fontSize = ''")
    page.set_viewport_size(size)
    return width <= PHONE["width"]
