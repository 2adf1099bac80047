"""How each firmware takes a position."""
