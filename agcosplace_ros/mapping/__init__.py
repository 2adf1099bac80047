"""Building a map from surveys and rasters."""
