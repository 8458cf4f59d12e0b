"""Rounding, and lengths of time."""

import math
from datetime import timedelta
from fractions import Fraction
from itertools import accumulate, pairwise


def rounded(number, places):
    units = math.floor(abs(number) * 10**places + Fraction(1, 2))
    return Fraction(units if number >= 0 else -units, 10**places)


def percent(amount, rate):
    return amount * Fraction(rate, 100)


def shared_out(amount, weights, places):
    """In proportion. The running total is what is rounded, so the parts add up."""
    whole, reached = sum(weights.values()), accumulate(weights.values(), initial=0)
    so_far = pairwise(rounded(amount * weight / whole, places) for weight in reached)
    return {key: after - before for key, (before, after) in zip(weights, so_far, strict=True)}


def seconds(start, end):
    return Fraction((end - start) // timedelta(microseconds=1), 10**6)
