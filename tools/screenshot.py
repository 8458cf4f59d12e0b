"""Takes the README's picture of the console.

Given a folder, it takes one page of each kind that links reach: at a desk's width, and at a phone's
with large text.
"""

import re
import sys
import tempfile
from collections import deque
from pathlib import Path

import browsing
import demo_books
import served
from scenario import Shop


def crawl(page, url, first, out):
    waiting, seen = deque(url + address for address in first), set()
    while waiting:
        address = waiting.popleft().partition("#")[0]
        kind = re.sub(r"/portal/[^/]+", "portal", re.sub(r"=[^&]*", "", address.removeprefix(url)))
        kind = re.sub(r"[^a-z]+", "-", re.sub(r"\d+", "n", kind.lower())).strip("-")
        if kind in seen or kind.endswith(("pdf", "evidence", "download")):
            continue
        seen.add(kind)
        page.set_viewport_size(browsing.WIDE)
        page.goto(address)
        waiting += page.eval_on_selector_all("a[href^='/']", "links => links.map(a => a.href)")
        page.screenshot(path=f"{out}-wide-{kind}.png", full_page=True)
        page.set_viewport_size(browsing.PHONE)
        page.evaluate("document.documentElement.style.fontSize = '150%'")
        page.screenshot(path=f"{out}-phone-{kind}.png", full_page=True)
        if page.evaluate("document.documentElement.scrollWidth") > browsing.PHONE["width"]:
            print(f"Too wide for a phone: {kind}")


def take(browser, folder, full, out):
    location = str(Path(folder, f"{full}.db"))
    if full:
        demo_books.make(location)
    with Shop(location) as shop:
        shop.now = demo_books.NOW
        with served.on_a_thread(shop, Path(folder)) as site:
            page = browser.new_page(viewport=browsing.WIDE)
            browsing.sign_in(page, site.url, shop.keys.create("finance", "admin").key)
            if out.suffix == ".png":
                page.screenshot(path=out, full_page=True)
                return
            name = "acme" if full else "nobody"
            long_name = "Donaudampfschifffahrtsgesellschaft Kapitänsvereinigung GmbH & Co. KG"
            (shop.customers.change if full else shop.customers.add)(name, name=long_name)
            first = ["/console", f"/console/customer?id={name}", shop.portal.create(name).path]
            first += ["/console/customer/commitment?customer=fjord&name=commitment"] * full
            crawl(page, site.url, first, out / ("full" if full else "empty"))


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, browsing.chromium() as browser:
        for full in [True] if out.suffix == ".png" else [True, False]:
            take(browser, folder, full, out)
