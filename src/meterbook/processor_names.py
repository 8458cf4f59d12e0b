"""The payment processors. Each has a module of its name in `connectors.processors`."""

from typing import Literal

ProcessorName = Literal["stripe"]
