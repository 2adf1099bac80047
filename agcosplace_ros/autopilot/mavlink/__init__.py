"""MAVLink plumbing: the connection, telemetry, parameters and sensor streams."""
