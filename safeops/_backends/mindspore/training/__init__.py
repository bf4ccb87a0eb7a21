"""MindSpore's optimizers and schedules."""
