"""Keeps the ports of a cluster on this machine out of the network's reach.

A TensorFlow server runs any graph that it is sent, and listens on every interface whatever
`TF_CONFIG` says. So the workers start under a seccomp filter, which makes Linux ask the supervisor
about each `bind` call. If the call is for a port of the cluster, the supervisor replaces the socket
with one that is bound to 127.0.0.1. Any other call goes ahead. This works for any program, and the
ports are never open to the network, even briefly.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import errno
import os
import platform
import re
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from tfrobust.faults import UsageError

T = TypeVar("T")

# From linux/seccomp.h and linux/filter.h. Each processor has its code, and its two call numbers.
_PROCESSORS = {"x86_64": (0xC000003E, 317, 49), "aarch64": (0xC00000B7, 277, 200)}
_NO_NEW_PRIVILEGES, _SET_FILTER, _WITH_LISTENER, _AT_FULL_SPEED = 38, 1, 8, 4
_LOAD, _IF_EQUAL, _RETURN, _ASK, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_RECEIVE, _ANSWER, _GIVE_FILE, _GO_AHEAD, _REPLACE = 0xC0502100, 0xC0182101, 0x40182103, 1, 1
_QUESTION = struct.Struct("QI20x3Q24x")  # Its number, the thread, and the arguments of `bind`.
_SHORTEST_ADDRESS = 16
_LOOPBACK = {int(socket.AF_INET): "127.0.0.1", int(socket.AF_INET6): "::ffff:127.0.0.1"}


def on_loopback(ports: Collection[int], start: Callable[[], T]) -> T:
    """Calls `start`. The processes that it starts can listen on `ports` at 127.0.0.1 alone.

    Raises:
        UsageError: If this system cannot enforce that. Nothing has been started then.
    """
    # A filter cannot be removed, so it is set on a separate thread, whose children inherit it.
    with concurrent.futures.ThreadPoolExecutor(1) as filtered:
        try:
            listener = filtered.submit(_filter_this_thread).result()
            threading.Thread(target=_answer_all, args=(listener, ports), daemon=True).start()
            filtered.submit(_try_out, min(ports)).result()
        except OSError as error:
            raise UsageError(
                "--workers would let anyone on the network run code here. Keeping its ports on "
                f"loopback needs seccomp of Linux 5.9 or later ({error.strerror or error}). Drop "
                "--workers, or start each worker with its own TF_CONFIG behind a firewall."
            ) from error
        return filtered.submit(start).result()


def _try_out(port: int) -> None:
    with socket.socket() as trial:
        trial.bind(("0.0.0.0", port))
        if trial.getsockname()[0] != "127.0.0.1":
            raise OSError("the filter has no effect")


def _filter_this_thread() -> int:
    """Installs the filter. Returns the file descriptor on which Linux asks about each `bind`."""
    if sys.platform != "linux" or platform.machine() not in _PROCESSORS:
        raise OSError(f"this is {platform.system()} on {platform.machine()}")
    processor, seccomp, bind = _PROCESSORS[platform.machine()]
    steps = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 0, 3, processor),
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 0, 1, bind),
        (_RETURN, 0, 0, _ASK),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return _call("syscall", seccomp, _SET_FILTER, _WITH_LISTENER | _AT_FULL_SPEED, program)


def _answer_all(listener: int, ports: Collection[int]) -> None:
    """Answers Linux until every filtered process has ended. Without an answer, `bind` fails."""
    questions = select.poll()
    questions.register(listener, select.POLLIN)
    try:
        while questions.poll()[0][1] & select.POLLIN:
            question = ctypes.create_string_buffer(_QUESTION.size)
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # The asker has died.
                _call("ioctl", listener, _RECEIVE, question)
                try:
                    failure, flags = 0, 0 if _bind(listener, ports, question.raw) else _GO_AHEAD
                except OSError as error:
                    failure, flags = -(error.errno or errno.EPERM), 0
                answer = question.raw[:8] + struct.pack("qiI", 0, failure, flags)
                _call("ioctl", listener, _ANSWER, answer)
    finally:
        os.close(listener)


def _bind(listener: int, ports: Collection[int], question: bytes) -> bool:
    """If the `bind` is for one of `ports`, does it on loopback instead, and returns `True`."""
    number, thread, descriptor, pointer, length = _QUESTION.unpack(question)
    if length < _SHORTEST_ADDRESS:
        return False
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        address = os.pread(memory.fileno(), 4, pointer)
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:], "big")
    if family not in _LOOPBACK or port not in ports:
        return False
    details = Path(f"/proc/{thread}/fdinfo/{descriptor}").read_text()
    flags = int(re.findall(r"flags:\s*(\d+)", details)[0], 8)
    with socket.socket(family) as own:
        own.setblocking(not flags & os.O_NONBLOCK)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if family == socket.AF_INET6:
            own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        own.bind((_LOOPBACK[family], port))
        gift = struct.pack("Q4I", number, _REPLACE, own.fileno(), descriptor, flags & os.O_CLOEXEC)
        _call("ioctl", listener, _GIVE_FILE, gift)
    return True


def _call(name: str, *arguments: Any) -> int:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
