"""For servers that listen on every interface."""

import fcntl
import socket
import struct

_SET_INTERFACE_FLAGS = 0x8914


def bring_up_loopback():
    """Call it in a new network namespace."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
