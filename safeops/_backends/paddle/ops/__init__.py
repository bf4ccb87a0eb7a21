"""The guards of Paddle's ops, by family."""
