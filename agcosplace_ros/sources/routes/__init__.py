"""Readers for mission plans, routes and areas."""
