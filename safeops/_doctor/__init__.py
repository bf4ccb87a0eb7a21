"""Finding the real culprit: installation checks, kernel probes and log reading."""
