"""Rate cards: tables of prices by dimension and date, which plans share."""
