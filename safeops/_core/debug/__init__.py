"""Debug mode: watch a kernel, and compare its result with the CPU's."""
