"""Functions for worker processes, which crash or hang on cue."""

import os
import signal
import time
from pathlib import Path

from tfrobust.corpus.surveying.inspection import inspect


def obey(order):
    if order == "crash" or (isinstance(order, Path) and not order.exists()):
        if isinstance(order, Path):
            order.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "hang":
        time.sleep(600)
    if order == "bug":
        raise KeyError(order)
    print("a decoder's chatter", flush=True)
    return order


def inspect_or_crash(request):
    for path in filter(None, (request.pair.image, request.pair.mask)):
        if Path(path).read_bytes() == b"crash":
            obey("crash")
    return inspect(request)
