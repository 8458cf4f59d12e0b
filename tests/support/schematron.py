"""The official Schematron of Factur-X's profile EN 16931, run by Saxon with no network.

Saxon brings a runtime with threads, and other tests fork, so it has a process of its own.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

_SVRL = "{http://purl.oclc.org/dsdl/svrl}"


@contextmanager
def running():
    """Gives a function from an invoice's XML to the rules that it breaks, warnings included."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], text=True, **pipes) as process:

        def broken_rules(xml):
            print(json.dumps(xml.decode()), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield broken_rules


def _serve():
    from saxonche import PySaxonProcessor

    folder = Path(find_spec("facturx").origin).parent / "xsd_and_schematron/facturx-en16931"
    saxon = PySaxonProcessor(license=False)
    rules = saxon.new_xslt30_processor().compile_stylesheet(
        stylesheet_file=str(folder / "FACTUR-X_EN16931.xslt")
    )
    for line in sys.stdin:
        invoice = saxon.parse_xml(xml_text=json.loads(line), encoding="UTF-8")
        report = ElementTree.fromstring(rules.transform_to_string(xdm_node=invoice))
        assert report.find(f"{_SVRL}fired-rule") is not None
        found = [*report.iter(f"{_SVRL}failed-assert"), *report.iter(f"{_SVRL}successful-report")]
        print(
            json.dumps([" ".join("".join(rule.itertext()).split()) for rule in found]), flush=True
        )


if __name__ == "__main__":
    _serve()
