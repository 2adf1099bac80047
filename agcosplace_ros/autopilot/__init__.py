"""The MAVLink link: positions out, telemetry in."""
