"""The `paper` training preset."""
