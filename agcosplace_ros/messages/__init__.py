"""ROS messages to frames, and results to ROS messages, without rclpy."""
