"""Other systems. These are leaves: no rule of billing imports them."""
