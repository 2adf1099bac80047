"""Image motion, IMU and odometry as increments between frames, and their fault checks."""
