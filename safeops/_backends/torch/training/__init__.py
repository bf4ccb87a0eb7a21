"""The hooks on torch's optimizers and schedules."""
