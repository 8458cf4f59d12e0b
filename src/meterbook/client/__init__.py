"""The producer's SDK. It imports none of the engine."""

from meterbook.client.checks import CheckResult, Unreachable
from meterbook.client.client import Client
from meterbook.client.sender import Problem
from meterbook.client.spool import SpoolFailed, SpoolFull

__all__ = ["CheckResult", "Client", "Problem", "SpoolFailed", "SpoolFull", "Unreachable"]
