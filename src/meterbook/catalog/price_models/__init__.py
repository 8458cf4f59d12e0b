"""The price models, one in each file. README.md says how to add one."""

from typing import TYPE_CHECKING, Literal

from meterbook.catalog.discovery import classes_by_file
from meterbook.catalog.price_models.base import PriceModel

PRICE_MODELS: dict[str, type[PriceModel]] = classes_by_file(__name__, PriceModel)

# As a Literal, it makes decoding refuse a model that has no file, and the API's schema list them.
if TYPE_CHECKING:
    PriceModelName = str
else:
    PriceModelName = Literal[tuple(PRICE_MODELS)]
