"""Records, settings, geodesy and other code that every layer uses."""
