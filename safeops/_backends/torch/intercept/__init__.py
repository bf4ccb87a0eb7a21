"""How calls to torch reach safeops."""
