"""The text of a file that a user brings."""

import logging

from bs4.dammit import UnicodeDammit

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # it warns of an empty file


def decode(content: bytes) -> str:
    """By the byte-order mark, or else as the first of these that fits. Statistical detectors misread short files."""
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
