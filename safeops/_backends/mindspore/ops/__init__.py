"""The guards of MindSpore's ops, by family."""
