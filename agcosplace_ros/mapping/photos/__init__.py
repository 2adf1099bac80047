"""Building the photo layer of a map."""
