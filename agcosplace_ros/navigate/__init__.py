"""State estimation over a sequence of frames."""
