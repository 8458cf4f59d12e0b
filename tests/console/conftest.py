import pytest

import browsing


@pytest.fixture
def staff(browser, any_site):
    """A page in Chromium. Calling `staff.sign_in()` does so as "controller", who may approve."""
    key = any_site.shop.keys.create("controller", "approve").key
    with browser.new_context(viewport=browsing.WIDE, base_url=any_site.url) as context:
        page = context.new_page()
        page.sign_in = lambda: browsing.sign_in(page, any_site.url, key)
        yield page
