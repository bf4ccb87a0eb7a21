"""Say why a fault happened. These subscribe to the core's call path, which imports none of them."""
