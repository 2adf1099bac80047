"""Autopilot flight logs, and their synchronization with a video or photos."""
