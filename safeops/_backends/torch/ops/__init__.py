"""The guards of torch's ops, by family."""
