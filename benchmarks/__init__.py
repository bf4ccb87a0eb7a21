"""What safeops costs, as ratios from one run: `python -m benchmarks`. `workers` describes the method."""
