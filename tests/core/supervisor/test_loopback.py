"""A local cluster's ports are never open to the network. No test here listens on a wildcard."""

import errno
import json
import socket

import pytest

from tfrobust.core.supervisor import loopback, supervise
from tfrobust.faults import UsageError

BINDS = """
port = int(config["cluster"]["worker"][index].partition(":")[2])
own, other = socket.socket(FAMILY), socket.socket()
own.setblocking(index == 0)
own.bind(("", port))
other.bind(("", 0))
os.get_blocking(own.fileno()) == (index == 0) or sys.exit(2)
host, bound = own.getsockname()[:2]
note("bound", json.dumps([host, bound == port, own.get_inheritable(), other.getsockname()[0]]))
while len(notes("bound")) < 2 * start:
    time.sleep(0.01)
start == 1 and index == 1 and os._exit(9)
"""


@pytest.mark.parametrize(
    ("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")]
)
def test_the_clusters_ports_alone_are_bound_to_loopback_at_each_start(script, family, host):
    try:
        socket.socket(family).close()
    except OSError:
        pytest.skip("this system has no IPv6")
    python, child = script(f"import socket\nFAMILY = {int(family)}{BINDS}")
    assert supervise([python, "-I", child], workers=2) == 0
    assert list(map(json.loads, script.notes("bound"))) == [[host, True, False, "0.0.0.0"]] * 4


def test_a_system_that_cannot_keep_them_there_is_refused(script, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(loopback, "_call", refuse)
    with pytest.raises(UsageError, match=r"Linux 5.9 or later \(Invalid argument"):
        supervise(script(""), workers=2)
    assert script.starts == 0
    assert supervise(script("")) == 0
