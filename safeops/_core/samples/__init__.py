"""Trace a refusal back to the samples of a dataset, from what the loaders have lately delivered."""
