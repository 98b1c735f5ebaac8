"""The layout of a sketch: a tensor is read as rows, which are added up with signs, and then its columns likewise.

Each framework has tables of signs and its own arithmetic. Stored traces depend on every number here.
"""

from __future__ import annotations

import zlib

from instep.records.trace import BUCKETS

WIDTH = 1021  # prime: at 1024, a rank-one error could vanish
PADDED_WIDTH = -(-WIDTH // BUCKETS) * BUCKETS
SIGN_PERIOD = 8191


def sign_start(name: str, row: int = 0) -> int:
    """The place in the table of signs for that row of the tensor."""
    return (zlib.crc32(name.encode()) + row) % SIGN_PERIOD
