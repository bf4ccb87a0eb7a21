"""The script that `safeops demo` copies and runs."""
