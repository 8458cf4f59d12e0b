"""From quantities to money. Pure: no I/O, and no clock."""
