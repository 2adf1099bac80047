# Fuses /vpr/odom with a continuous odometry source, and publishes map -> odom:
#   ros2 run robot_localization ekf_node --ros-args --params-file robot_localization.yaml
# Checked against robot_localization's documentation; it has not been run.
#
# Something else must publish odom -> base_link. Leave the node's publish_tf off, and do not give it
# the same odometry_topic, which would be counted twice.
ekf_filter_node:
  ros__parameters:
    frequency: 30.0
    two_d_mode: false
    map_frame: map
    odom_frame: odom
    base_link_frame: base_link
    world_frame: map

    # Rows: position, orientation, velocity, angular velocity, acceleration.
    odom0: /vpr/odom
    odom0_config: [true, true, true,
                   false, false, true,
                   false, false, false,
                   false, false, false,
                   false, false, false]
    odom0_differential: false
    odom0_relative: false
    odom0_queue_size: 10

    odom1: /odom
    odom1_config: [false, false, false,
                   true, true, false,
                   true, true, true,
                   true, true, true,
                   false, false, false]
    odom1_queue_size: 10

    # A fix carries its exposure's stamp, so it is older than the odometry that arrives with it.
    smooth_lagged_data: true
    history_length: 2.0
