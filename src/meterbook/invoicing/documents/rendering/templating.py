"""HTML templates, in which every value is escaped."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def environment(*packages: str) -> Environment:
    """It finds the templates of the packages, and those of the document."""
    return Environment(
        loader=ChoiceLoader(
            [
                PackageLoader(package)
                for package in (*packages, "meterbook.invoicing.documents.rendering")
            ]
        ),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
