# Every setting at its default, written by `make settings`. Edit a copy.
/**:
  ros__parameters:
    # auto takes TorchScript where there is a CUDA GPU, and ONNX Runtime int8 elsewhere.
    engine: "auto"  # one of auto, onnx, torchscript

    # The most threads that any library may use; 0 is all.
    threads: 0  # a whole number from 0 to 256

    # The TorchScript descriptor, for a map that was built with one.
    model: ""  # text

    # How many views to retrieve for each frame.
    top_k: 20  # a whole number from 1 to 200

    # A match less certain than this gives no fix.
    max_sigma_m: 28.0  # a number from 1 to 1000

    # A ROS calibration file; it overrides CameraInfo and EXIF.
    camera.calibration: ""  # text

    # Mounting: turn to the right of the nose.
    camera.yaw_deg: 0.0  # a number from -360 to 360

    # Mounting: 0 looks ahead, -90 straight down.
    camera.pitch_deg: -90.0  # a number from -180 to 180

    # Mounting: clockwise about the lens's axis.
    camera.roll_deg: 0.0  # a number from -360 to 360

    # Lever arm: forward of the body's origin.
    camera.x_m: 0.0  # a number from -20 to 20

    # Lever arm: left of the body's origin.
    camera.y_m: 0.0  # a number from -20 to 20

    # Lever arm: above the body's origin.
    camera.z_m: 0.0  # a number from -20 to 20

    # Added to an image's stamp, it gives the exposure on the IMU's clock.
    camera.time_offset_s: 0.0  # a number from -2 to 2

    # The camera turns on the body: heading is the camera's, body attitude is unused.
    camera.gimbal: false  # true or false

    # Fuse image motion and map matches; off, each frame is alone.
    tracking.enabled: true  # true or false

    # Past this uncertainty a track gives no fix.
    tracking.max_sigma_m: 28.0  # a number from 1 to 1000

    # With no map match for this long, no fix.
    tracking.max_coast_s: 20.0  # a number from 0 to 600

    # A match that needs more speed is held back.
    tracking.max_speed_m_s: 60.0  # a number from 1 to 400

    # Where the first frame is taken.
    initial_position.latitude: 0.0  # a number from -90 to 90

    # With latitude; both 0 states no position.
    initial_position.longitude: 0.0  # a number from -180 to 180

    # The standard deviation of that position's error.
    initial_position.sigma_m: 10.0  # a number from 0.1 to 10000

    # The map directory; empty is where `map build` writes by default.
    map: ""  # text

    # The camera: Image or CompressedImage.
    image_topic: "/camera/image_raw"  # text

    # The lens; empty is camera_info beside the image topic.
    camera_info_topic: ""  # text

    # Optional: an Imu with the body's rates and accelerations, its orientation, or both.
    imu_topic: ""  # text

    # Optional: an Odometry, as from VIO, used when there is no full IMU.
    odometry_topic: ""  # text

    # Optional: height above ground, as Float64, Float32, Range or PointStamped.
    height_topic: ""  # text

    # Optional: the real receiver's NavSatFix, for the failover only.
    gps_topic: ""  # text

    # The frame on the vehicle that fixes are given for.
    frame_id: "base_link"  # text

    # The name of the local frame of /vpr/odom.
    odom_frame_id: "map"  # text

    # Publish odom_frame_id to odom on /tf, or to frame_id if that has no parent.
    publish_tf: false  # true or false

    # With no frame for this long, the camera is reported as silent.
    camera_timeout_s: 1.0  # a number from 0.1 to 600

    # GPS may be this far from offset-corrected vision, or further where vision is uncertain.
    failover.disagreement_m: 8.0  # a number from 1 to 1000

    # The largest offset of the map that may be learnt from GPS.
    failover.max_offset_m: 30.0  # a number from 0 to 1000

    # How long GPS must disagree before vision takes over.
    failover.hold_s: 1.0  # a number from 0 to 600

    # How long GPS must be healthy and agree before it is used again.
    failover.recover_s: 5.0  # a number from 0 to 600

    # GPS is lost after this long with no new message.
    failover.gps_timeout_s: 1.5  # a number from 0.1 to 60

    # A comparison of GPS with vision is out of date after this long.
    failover.vision_timeout_s: 1.5  # a number from 0.1 to 60

    # GPS that reports a larger sigma gives way to a better vision fix.
    failover.max_gps_sigma_m: 15.0  # a number from 1 to 1000

    # serial:DEVICE:BAUD, udpin:HOST:PORT, udpout:HOST:PORT or tcp:HOST:PORT; empty is off.
    autopilot.url: ""  # text

    # The autopilot's firmware.
    autopilot.kind: "ardupilot"  # one of ardupilot, px4

    # The vehicle's MAVLink system id; others are ignored.
    autopilot.system_id: 1  # a whole number from 1 to 254

    # A less certain position is sent as no fix.
    autopilot.max_sigma_m: 15.0  # a number from 0.5 to 100

    # The RC channel of the pilot's switch: automatic, GPS, vision. 0 is none.
    autopilot.override_channel: 0  # a whole number from 0 to 18

    # A file with the MAVLink 2 signing key or passphrase; empty is unsigned.
    autopilot.signing_key_file: ""  # text

    # Send positions that the vehicle cannot have reached. Never with propellers on.
    autopilot.bench_test: false  # true or false
