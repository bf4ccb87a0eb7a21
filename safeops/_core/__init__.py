"""What every framework shares: settings, rules of valid input, errors, events and modes."""
