"""Predicting the fixes along a planned route."""
