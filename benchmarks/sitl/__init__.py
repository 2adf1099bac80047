"""Closed-loop flights of the real node with an ArduPilot SITL binary. See autopilot.py."""
