"""Debug mode: catch a kernel that faults, or that disagrees with the CPU."""
