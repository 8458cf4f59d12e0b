"""`draft --llm`: a catalog and a rate card of list prices, from the package genai-prices."""
