"""Paddle's optimizers and schedules."""
