"""Calibration of a model's match thresholds on wrong locations."""
