"""How calls to Paddle reach safeops."""
