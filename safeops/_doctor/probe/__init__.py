"""Find a device's broken kernels, and the remedies that work.

Each op's description has its inputs and their known answers, and a kit makes the calls in one framework. `inquiry`
decides what to try and which op to blame. It runs in `worker`, a child process that `session` restarts when it dies.
"""
