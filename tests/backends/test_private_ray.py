import re
import sys

import pytest
from support.harness import SMALL_MODEL
from support.namespaces import ISOLATED, can_isolate

# With loopback alone, the kernel counts each try to reach anything else, name lookups included.
WITNESS = """
    import socket, subprocess, sys, psutil

    def unrouted():
        names, counts = [line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:")]
        six = dict(line.split() for line in open("/proc/net/snmp6"))
        return int(counts[names.index("OutNoRoutes")]) + int(six["Ip6OutNoRoutes"])

    run, listening = subprocess.Popen(sys.argv[1:]), set()
    while True:
        listening |= {each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
        try:
            run.wait(0.2)
            break
        except subprocess.TimeoutExpired:
            pass
    print("unrouted", unrouted())
    print("listening", *(address.ip for address in listening))
    socket.socket(type=socket.SOCK_DGRAM).connect_ex(("192.0.2.1", 9))
    print("control", unrouted())
    sys.exit(run.returncode)
"""


@pytest.mark.skipif(not can_isolate(), reason="network namespaces are not allowed here")
def test_a_private_ray_listens_on_loopback_contacts_nothing_and_leaves_the_home_alone(cli):
    home = cli.folder / "home"
    home.mkdir()
    cli.program = [*ISOLATED, sys.executable, cli.script(WITNESS)[-1], *cli.program]
    output = cli.run("run.steps=2", *SMALL_MODEL, env={"HOME": str(home)})

    assert "unrouted 0\n" in output
    assert "control 0" not in output
    addresses = re.search("listening (.*)", output)[1].split()
    assert len(addresses) >= 5
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert list(home.iterdir()) == []
