"""Camera calibration from an ordinary flight with GPS."""
