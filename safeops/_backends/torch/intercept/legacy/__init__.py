"""Interception for a torch whose dispatcher cannot hand a call on."""
