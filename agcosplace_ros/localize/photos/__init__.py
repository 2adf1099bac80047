"""Verification against survey photos."""
