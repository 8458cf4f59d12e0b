"""Every page and download that links reach answers, also on the books of the first release."""

import csv
import gzip
import re
from collections import Counter, deque
from html import unescape
from urllib.parse import urljoin, urlsplit

import pytest

import demo_books
import served
from scenario import ROOT, Shop, time

_OF_EACH_KIND = 4


def crawl(site):
    """Gives how many pages and how many downloads it opened."""
    client, shop = site.with_key(None), site.shop
    client.post("/console/sign-in", data={"key": site.key("admin")})
    names = shop.customers.ids()
    waiting = deque(["/console", *(shop.portal.create(name).path for name in names)])
    seen, kinds, opened = set(), Counter(), Counter()
    while waiting:
        address = waiting.popleft().partition("#")[0]
        kind = re.sub(r"\d+|(?<!download)(?<!reason)=[^&]*|(?<=portal/)[^/?]+", "", address)
        if address in seen or kinds[kind] >= _OF_EACH_KIND or address.endswith(("pdf", "evidence")):
            continue
        seen.add(address)
        kinds[kind] += 1
        answer = client.get(address)
        assert answer.status_code == 200, (address, answer.text[-600:])
        if "download=" in address:
            header, *rows = csv.reader(answer.content.decode("utf-8-sig").splitlines(True))
            assert {len(row) for row in rows} == {len(header)}, address
            assert len(set(header)) == len(header), address
        else:
            links = map(unescape, re.findall(r'<a [^>]*href="([/?][^"]*)"', answer.text))
            waiting += (urljoin(urlsplit(address).path, link) for link in links)
        opened["download=" in address] += 1
    return opened[False], opened[True]


@pytest.mark.long
@pytest.mark.parametrize("books", ["demo", "0001", "0001/old_rules"])
def test_every_link_leads_to_a_page_or_a_table(books, tmp_path):
    location = tmp_path / "books.db"
    if books == "demo":
        demo_books.make(str(location))
    else:
        stored = ROOT / "tests/stored" / books / "sqlite.db.gz"
        location.write_bytes(gzip.decompress(stored.read_bytes()))
    with Shop(str(location)) as shop:
        shop.now = demo_books.NOW if books == "demo" else time("05-03")
        with served.on_a_thread(shop, tmp_path) as site:
            pages, downloads = crawl(site)
    assert min(pages, downloads) > 40
