"""Delimited tables of geotags."""
