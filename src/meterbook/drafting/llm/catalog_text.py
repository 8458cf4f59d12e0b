"""The text of billing.toml."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from meterbook.core import decimals
from meterbook.drafting.llm.bands import Bands, provider_is
from meterbook.drafting.llm.card import PER

CARD, CARD_FILE = "llm", "llm-prices.csv"


def catalog_text(
    bands: Bands, spellings: Mapping[str, Sequence[str]], markup: Decimal = decimals.ZERO
) -> str:
    context, hours = bands.formulas()
    aliases = "".join(f'  if({provider_is(its)}, "{name}",\n' for name, its in spellings.items())
    return f"""\
# Bills events of the type llm.call at the list prices in {CARD_FILE}.
# After upgrading genai-prices, renew them from this folder with:
#   meterbook draft --llm --out . --refresh

[meters.input]
event = "llm.call"
aggregation = "sum"
formula = "input_tokens - cache_read_tokens - cache_write_tokens"
default = {{ cache_read_tokens = 0, cache_write_tokens = 0 }}
description = "Input tokens"

[meters.input.derive]
provider = '''
{aliases}  lower(provider){")" * len(spellings)}'''
model = "lower(model)"
# The rate card names the bands below. With other bands, usage would get the wrong price.
context = '''
{context}'''
hours = '''
{hours}'''

[meters.cache_read]
extends = "input"
value = "cache_read_tokens"
description = "Cache read tokens"

[meters.cache_write]
extends = "input"
value = "cache_write_tokens"
description = "Cache write tokens"

[meters.output]
extends = "input"
value = "output_tokens"
description = "Output tokens"

[rate_cards.{CARD}]
currency = "USD"
file = "{CARD_FILE}"
per = {PER:_}
markup = "{decimals.plain(markup)}%"

[plans.llm]
currency = "USD"
rate_cards = ["{CARD}"]

# Serves any customer who has no subscription of their own.
[default_subscription]
plan = "llm"
start = 2026-01-01
"""
