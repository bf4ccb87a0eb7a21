"""Find a device's broken kernels, and the remedies that work.

`problems` has the inputs and their known answers, and a kit makes the calls in one framework. `inquiry` decides
what to try and whom to blame. It runs in `worker`, a child process that `session` restarts after each death.
"""
