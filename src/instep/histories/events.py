"""TensorBoard's event files. Its own reader checks each byte in Python, which takes minutes for a long run."""

import math
import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from instep.histories.frame import Series, Unreadable, grouped, tidy

KIND = "a TensorBoard log"
_HEAD, _TAIL = 12, 4  # a record is its length, that length's checksum, an event and the event's checksum
_SMALL = 4096  # the longest event that is verified; larger ones hold images and graphs


def _crc_table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, (table >> 1) ^ np.uint32(0x82F63B78), table >> 1)
    return table


def checksums(stretches: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """The masked CRC-32C of each row, for all rows at once."""
    crc, table = np.full(len(stretches), 0xFFFFFFFF, np.uint32), _crc_table()
    for column in stretches.T:
        crc = table.take(crc.astype(np.uint8) ^ column) ^ (crc >> 8)
    return np.asarray(((~crc >> 15) | (~crc << 17)) + np.uint32(0xA282EAD8), np.uint32)


def _intact(content: bytes, starts: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
    """Whether each stretch of this length is followed by its checksum."""
    stretches = np.lib.stride_tricks.sliding_window_view(np.frombuffer(content, np.uint8), length + _TAIL)[starts]
    stored = np.ascontiguousarray(stretches[:, length:]).view("<u4")[:, 0]
    return np.asarray(checksums(stretches[:, :length]) == stored)


def is_event_file(content: bytes) -> bool:
    return len(content) >= _HEAD and bool(_intact(content, np.array([0]), 8)[0])


def _records(content: bytes, notes: list[str]) -> tuple[list[int], list[int]]:
    """Where each event starts, and its length."""
    starts, lengths = [], []
    place, size, read_length = 0, len(content), struct.Struct("<Q").unpack_from
    while place + _HEAD <= size:
        (length,) = read_length(content, place)
        if place + _HEAD + length + _TAIL > size:
            if not is_event_file(content[place : place + _HEAD]):
                raise _damaged(place)
            break
        starts.append(place + _HEAD)
        lengths.append(length)
        place += _HEAD + length + _TAIL
    if place < size:
        notes.append("Its last event breaks off, and was left out.")
    all_starts, all_lengths = np.array(starts, np.int64), np.array(lengths, np.int64)
    for length in np.unique(all_lengths[all_lengths <= _SMALL]):
        alike = all_starts[all_lengths == length]
        if not (intact := _intact(content, alike, int(length))).all():
            raise _damaged(int(alike[~intact][0]))
    return starts, lengths


def _damaged(place: int) -> Unreadable:
    return Unreadable(f"it is a TensorBoard event file that is damaged at byte {place}. Copy it again, as binary")


def read_series(contents: Sequence[bytes], notes: list[str]) -> list[Series]:
    """The scalars of a run's event files, which are given in order of time, without those that a restart purged."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    tags: list[str] = []
    steps: list[int] = []
    values: list[float] = []
    plugins: dict[str, str] = {}  # only a tag's first event has to say what it holds
    for content in contents:
        for start, length in zip(*_records(content, notes), strict=True):
            event = Event.FromString(content[start : start + length])
            if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                kept = [step < event.step for step in steps]
                if purged := [value for value, keep in zip(values, kept, strict=True) if not keep]:
                    notes.append(_purge_note(event.step, purged))
                    tags, steps, values = (
                        list(compress(tags, kept)),
                        list(compress(steps, kept)),
                        list(compress(values, kept)),
                    )
            for item in event.summary.value[:]:
                value = item.simple_value
                if not value and not item.HasField("simple_value") and (value := _scalar(item, plugins)) is None:
                    continue
                tags.append(item.tag)
                steps.append(event.step)
                values.append(value)
    return grouped(tags, steps, values) if tags else []


def _purge_note(step: int, purged: list[float]) -> str:
    diverged = sum(not math.isfinite(value) for value in purged)
    among = f", {diverged} of them NaN or infinite" if diverged else ""
    return f"A restart at step {step} purged {len(purged)} values from there on{among}."


def _scalar(item: Any, plugins: dict[str, str]) -> float | None:
    """TensorFlow 2 and Keras write scalars as tensors."""
    if name := item.metadata.plugin_data.plugin_name:
        plugins[item.tag] = name
    if plugins.get(item.tag) != "scalars" or not item.HasField("tensor"):
        return None
    if item.tensor.dtype == 1 and len(content := item.tensor.tensor_content) == 4:
        return float(struct.unpack("<f", content)[0])
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(item.tensor).item())


def read_events(content: bytes) -> pd.DataFrame:
    notes: list[str] = []
    return tidy(read_series([content], notes), KIND, notes)
