"""Building the orthophoto layer of a map."""
