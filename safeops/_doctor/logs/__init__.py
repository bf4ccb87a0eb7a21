"""From a crash log to the next step: `stream` decodes it, `scan` finds faults, `blame` and `advice` judge them."""
