"""Readers for geotag tables, KML and file names."""
