"""How calls to MindSpore reach safeops."""
