"""Where periods begin and end."""

from scenario import catalog, time


def test_month_end_drift(shop):
    shop.terms(catalog(subscription='start = 2025-08-31\nalign = "start"'))
    ends = [f"{invoice.period_end:%d %b}" for invoice in shop.close_on("04-01").issued]
    assert ends == ["30 Sep", "31 Oct", "30 Nov", "31 Dec", "31 Jan", "28 Feb", "31 Mar"]


def test_the_billing_day_shifts_with_dst(lite):
    start = 'start = 2025-03-05T23:40:00\nalign = "start"'
    lite.terms(catalog(customer='timezone = "America/Chicago"', subscription=start))
    assert lite.invoice_on("2025-04-07").period_end == time("2025-04-05T23:40-05:00")
