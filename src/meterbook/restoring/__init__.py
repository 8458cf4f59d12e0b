"""Goes back to a backup, without forgetting what the outside world has seen since."""

from meterbook.restoring.steps import Restored, restore

__all__ = ["Restored", "restore"]
