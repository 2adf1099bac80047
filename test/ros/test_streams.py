from agcosplace_ros.ros.streams import StreamMonitor


def identify_all(monitor, sequence_numbers, publisher_count, start_s=0):
    return [
        monitor.identify_publisher("camera", number, publisher_count, start_s + index / 20)
        for index, number in enumerate(sequence_numbers)
    ]


def test_lost_frames_are_counted_and_named():
    monitor = StreamMonitor()
    assert identify_all(monitor, [5, 6, 8, 9], 1) == [0] * 4
    assert (monitor.lost_count, monitor.get_warnings()) == (1, {})
    assert identify_all(monitor, [16, 50, 1, 2], 1, 1) == [0] * 4
    assert monitor.lost_count == 40
    assert "lost in transport" in monitor.get_warnings()["loss"]


def test_publishers_with_distant_sequences_are_told_apart():
    monitor = StreamMonitor()
    assert identify_all(monitor, [100, 1, 101, 2, 3, 102], 2) == [0, 1, 0, 1, 1, 0]
    assert not monitor.lost_count


def test_publishers_in_step_are_both_withheld_until_one_stops():
    monitor = StreamMonitor()
    assert identify_all(monitor, [1, 1, 2, 2, 3, 3], 2)[1:] == [None] * 5
    assert "cannot be told apart" in monitor.get_warnings()["cameras"]
    assert len(set(identify_all(monitor, range(4, 100), 1, 1)[-40:]) - {None}) == 1
    assert not monitor.get_warnings()
