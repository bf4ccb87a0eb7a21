"""What safeops tells and stores: events, the console, the report and dumps."""
