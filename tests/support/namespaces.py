"""Network namespaces for tests."""

import functools
import shutil
import subprocess

# A namespace with loopback and nothing else, for any user.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated"]


@functools.cache
def can_isolate():
    return bool(shutil.which("unshare")) and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
