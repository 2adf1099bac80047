"""The error-state Kalman filter that each hypothesis runs."""
