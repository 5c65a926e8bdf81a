"""Runs a command, and prints where it listened and how often it tried to reach anything but loopback.

It needs a network namespace with loopback alone. There the kernel counts each such try, name lookups included.
"""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import psutil


def unrouted():
    names, counts = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line.startswith("Ip:")]
    six = dict(line.split() for line in Path("/proc/net/snmp6").read_text().splitlines())
    return int(counts[names.index("OutNoRoutes")]) + int(six["Ip6OutNoRoutes"])


assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], "not in an isolated network"
run, listening = subprocess.Popen(sys.argv[1:]), set()
while run.returncode is None:
    listening |= {each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(0.2)
print("unrouted", unrouted())
print("listening", *(address.ip for address in listening))
# Show that the count works. Connecting a UDP socket looks for a route, and sends nothing.
socket.socket(type=socket.SOCK_DGRAM).connect_ex(("192.0.2.1", 9))
print("control", unrouted())
sys.exit(run.returncode)
