"""From a crash log to the next step.

`stream` decodes the log, and `scan` finds the `faults` in it. These read what surrounds a fault: `quotes`, `numbers`
and `sanitizer` for what it said, `blame`, `kernels` and `frames` for its op, kernel and line, and `job` for how the
job ran. `findings` gathers all that, and `advice` judges it, with its `verdicts` and `steps`.
"""
