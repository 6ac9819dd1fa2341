"""Patches the windows in CRIU's images of TCP connections, which would be slow or stall after a restore. It blocks."""

from pathlib import Path
from typing import Any

from sojourn_migrator.criu import image, image_names
from sojourn_migrator.criu.installation import CriuInstallation

FORMAT = "images.tcp_stream_pb2"
_CLOSE_WAIT, _LAST_ACK, _CLOSING = 8, 9, 11
_WINDOW_RANGE = 1 << 16  # The window field of a TCP segment has 16 bits.
_FIRST_WINDOW_BYTES = 32 << 10  # This is more than a restored connection sends before its first acknowledgement.


def patch(folder: Path, criu: CriuInstallation) -> None:
    if not (paths := list(folder.glob("tcp-stream-*.img"))):
        return
    records = image.records((folder / image_names.FILES_IMAGE).read_bytes())
    files = map(criu.module(image_names.FILES_FORMAT).file_entry.FromString, records)
    states = {f"tcp-stream-{file.isk.ino:x}.img": file.isk.state for file in files if file.HasField("isk")}
    for path in paths:
        saved = path.read_bytes()
        record, queues = image.first_record(saved)
        stream = criu.module(FORMAT).tcp_stream_entry.FromString(record)
        if states.get(path.name) in (_CLOSE_WAIT, _LAST_ACK, _CLOSING):
            _keep_window_open(stream)
        _let_segments_grow(stream)
        with open(path, "r+b") as file:
            file.writelines((image.with_records(saved, [stream.SerializeToString()]), queues))
            file.truncate()


def _keep_window_open(stream: Any) -> None:
    """Put the peer's window into the low bits of this end's window, for a connection that has had a FIN.

    CRIU forges the peer's FIN, and puts those bits where the peer's window belongs. They are often 0, and then nothing
    is sent for seconds. This end's window has no other use once the peer has finished sending.
    """
    peer_window = min(stream.snd_wnd >> stream.snd_wscale, _WINDOW_RANGE - 1)
    stream.rcv_wnd += _WINDOW_RANGE - stream.rcv_wnd % _WINDOW_RANGE + peer_window


def _let_segments_grow(stream: Any) -> None:
    """Shrink the peer's recorded window, so that its next acknowledgement offers a larger one.

    A restored connection sends segments of 536 bytes until the peer offers a larger window than it ever has.
    """
    stream.snd_wnd = stream.max_window = min(stream.snd_wnd, _FIRST_WINDOW_BYTES)
