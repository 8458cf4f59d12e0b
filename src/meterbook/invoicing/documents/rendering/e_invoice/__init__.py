"""A document as an EN 16931 e-invoice, in the XML of Factur-X."""
