"""The payment processors. Each has a package of its name in `integrations`."""

from typing import Literal

ProcessorName = Literal["stripe"]
