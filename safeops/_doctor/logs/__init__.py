"""From a crash log to the next step.

`stream` decodes it, and `scan` finds the `faults` in it. `quotes`, `blame` and `job` read what surrounds them.
`advice` puts that together, with its `verdicts` and `steps`.
"""
