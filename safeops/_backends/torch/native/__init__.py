"""The native checks: a C++ gate in torch's dispatcher, and one CUDA kernel. docs/native.md tells how they are used.

`activation` decides whether to use them, `building` makes the library and `library` is its interface. The gate asks
`answers` what to do with a kind of call. `keeper` holds the devices. On NVIDIA's, `cuda` loads the kernel; on any
other the gate launches torch's own ops.
"""
