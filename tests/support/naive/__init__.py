"""The billing rules, written as plainly as can be, to judge the engine. It imports none of it.

Everything is recomputed from a list of events each time, in fractions.
"""
