"""Verification against orthophotos."""
