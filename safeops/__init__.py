"""Precise errors and safe fallbacks for fragile accelerator ops."""
