"""From a frame to a result. Knows nothing of ROS, files or the wall clock."""
