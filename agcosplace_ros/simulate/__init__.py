"""Generated terrain, simulated flights and their sensors."""
