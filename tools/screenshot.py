"""Takes the README's picture of the console. With a folder, it takes every page instead."""

import sys
import tempfile
from pathlib import Path

import browsing
import demo_books
import served
from scenario import Shop

EMPTY = ["", "invoices", "reviews", "customers", "events", "events?id=x", "lateness"]
EMPTY += ["reconciliations", "revenue", "invoices/none", "sign-in"]
FULL = ["invoices/INV-000004", "invoices/INV-000004/lines/2", "invoices/INV-000004/lines/9"]
FULL += ["reviews/1", "backfill?name=march-gateway-logs", "customer?id=acme", "events?id=evt-3"]


def take(browser, folder, full, out):
    location = str(Path(folder, f"{full}.db"))
    if full:
        demo_books.make(location)
    with Shop(location) as shop:
        shop.now = demo_books.NOW
        with served.on_a_thread(shop, Path(folder)) as site:
            page = browser.new_page(viewport=browsing.WIDE)
            browsing.sign_in(page, site.url, shop.keys.create("finance", "approve").key)
            if out.suffix == ".png":
                return page.screenshot(path=out, full_page=True)
            paths = [f"/console/{one}" for one in EMPTY + FULL * full]
            shop.customers.add("nobody")
            portal = shop.portal.create("acme" if full else "nobody").path
            paths += [portal, *(f"{portal}/{one}" for one in FULL[:2] * full)]
            paths += [] if full else ["/console/customer?id=nobody", "/portal/expired"]
            for number, path in enumerate(paths):
                page.goto(site.url + path)
                for name, size in (("wide", browsing.WIDE), ("phone", browsing.PHONE)):
                    page.set_viewport_size(size)
                    kind = "full" if full else "empty"
                    page.screenshot(path=out / f"{kind}-{name}-{number:02}.png", full_page=True)
    return None


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, browsing.chromium() as browser:
        for full in [True] if out.suffix == ".png" else [True, False]:
            take(browser, folder, full, out)
