import re
import sys
from pathlib import Path

import pytest
from support.harness import SMALL_MODEL
from support.namespaces import ISOLATED, can_isolate

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.skipif(not can_isolate(), reason="network namespaces are not allowed here")
def test_a_private_ray_listens_on_loopback_contacts_nothing_and_leaves_the_home_alone(cli):
    home = cli.folder / "home"
    home.mkdir()
    cli.program = [*ISOLATED, sys.executable, PROGRAMS / "watch_the_network.py", *cli.program]
    output = cli.run("run.steps=2", *SMALL_MODEL, env={"HOME": str(home)})

    assert "unrouted 0\n" in output
    assert "control 0" not in output
    addresses = re.search("listening (.*)", output)[1].split()
    assert len(addresses) >= 5
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert list(home.iterdir()) == []
