"""Making untrusted text safe to print."""

import re

# C0 and C1 controls, DEL, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that a terminal would interpret written as an escape."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
