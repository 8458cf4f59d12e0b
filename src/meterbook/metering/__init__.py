"""From events to quantities: meters compiled to SQL, run up to a cut."""
