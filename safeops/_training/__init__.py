"""Optimizer steps and schedules, for every framework. The core's call path imports none of this."""
