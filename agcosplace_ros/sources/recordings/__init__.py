"""Readers for bags, videos and their telemetry."""
