"""Tables that name one another, as with `extends`."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from meterbook.catalog import values
from meterbook.catalog.section import Section


def linked(sections: Mapping[str, Section], key: str, what: str) -> dict[str, str | None]:
    """Each table with the one that its `key` names, the named one first."""
    links = {
        name: section.get(key, values.one_of(sections, what)) for name, section in sections.items()
    }
    while True:
        graph = TopologicalSorter({name: [to] if to else [] for name, to in links.items()})
        try:
            return {name: links[name] for name in graph.static_order()}
        except CycleError as error:
            circle = error.args[1]
            sections[circle[0]].complain(key, f"goes in a circle: {' > '.join(circle)}")
            links[circle[0]] = None
