<?xml version="1.0"?>
<package format="3">
  <name>agcosplace_ros</name>
  <version>0.2.0</version>
  <description>Visual positioning for drones: AGCosPlace as a ROS 2 node.</description>
  <!-- colcon requires an address. This one is a placeholder: see CONTRIBUTING.md. -->
  <maintainer email="unset@example.invalid">The agcosplace_ros project</maintainer>
  <license>Apache-2.0</license>

  <!-- The Python libraries come from pip: setup.py lists them. -->
  <exec_depend>builtin_interfaces</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>nav_msgs</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2bag</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>

  <test_depend>python3-pytest</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
