"""Readers for photos and calibration files."""
