"""Find the op in which a NaN or an infinity was born."""
