"""`safeops.scan` and `safeops.without`: find every bad row of a dataset, and leave those rows out."""
