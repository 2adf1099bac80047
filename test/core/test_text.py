from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Skipped

NAME, ESCAPED = "é\x1b[2J\n\u202e\udce9.jpg", r"é\x1b[2J\n\u202e\udce9.jpg"


def test_messages_escape_control_characters_once():
    assert str(InputError(NAME)) == str(InputError(InputError(NAME))) == ESCAPED
    assert Skipped(NAME, NAME) == Skipped(ESCAPED, ESCAPED)
    assert Skipped(NAME, "").name == ESCAPED
