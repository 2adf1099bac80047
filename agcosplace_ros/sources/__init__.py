"""Readers for photos, geotags, rasters, video and bags."""
