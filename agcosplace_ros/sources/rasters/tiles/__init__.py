"""Tiled imagery: directories of XYZ tiles, and XYZ, WMS and WMTS services."""
