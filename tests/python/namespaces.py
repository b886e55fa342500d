"""Keeps a test's program off the network, where the kernel lets a user make namespaces."""

import functools
import os
import shutil
import subprocess

IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin") or "ip"
_PREFIX = ["unshare", "-rn", "sh", "-c", '"$0" link set lo up && exec "$@"', IP]


@functools.cache
def can_make_networks():
    return bool(shutil.which("unshare")) and not subprocess.run([*_PREFIX, "true"], check=False).returncode


def in_own_network(command):
    return [*_PREFIX, *command] if can_make_networks() else command
