"""How late usage arrives, and what another grace window would have done."""
