"""Several hosts on one machine."""

import contextlib
import os
import shutil
import subprocess
import uuid

import pytest

# With no name server in reach, torch's reverse lookups fail at once.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_CPP_LOG_LEVEL": "ERROR"}


class Network:
    """Hosts in namespaces of their own, joined by a bridge that is in another."""

    def __init__(self):
        self.prefix = f"adjourn-{uuid.uuid4().hex[:8]}"
        self.names = []

    def ip(self, name, *words):
        subprocess.run(["ip", "-n", f"{self.prefix}-{name}", *words], check=True, timeout=30)

    def add(self, name):
        subprocess.run(
            ["ip", "netns", "add", f"{self.prefix}-{name}"],
            check=True,
            timeout=30,
            capture_output=True,
        )
        self.names.append(name)

    def build(self, hosts):
        self.add("switch")
        self.ip("switch", "link", "add", "wire", "up", "type", "bridge")
        for host in range(hosts):
            self.add(host)
            self.ip(
                "switch",
                "link",
                "add",
                f"port{host}",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                f"{self.prefix}-{host}",
            )
            self.ip("switch", "link", "set", f"port{host}", "master", "wire", "up")
            self.ip(host, "address", "add", f"10.77.0.{host + 1}/24", "dev", "eth0")
            for device in "eth0", "lo":
                self.ip(host, "link", "set", device, "up")

    def plug(self, host, on):
        self.ip(
            "switch", "link", "set", f"port{host}", *(["master", "wire"] if on else ["nomaster"])
        )

    def on(self, host, hosts_file="/etc/hosts"):
        """The words that run a command on that host, which knows the names in `hosts_file`."""
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        inside = ["unshare", "--uts", "--mount", "sh", "-c", script, f"host{host}", hosts_file]
        return ["ip", "netns", "exec", f"{self.prefix}-{host}", *inside]


@contextlib.contextmanager
def new_network():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    made = Network()
    try:
        made.add("probe")
    except subprocess.CalledProcessError:
        pytest.skip("this machine does not allow network namespaces")
    yield made
    for name in made.names:
        subprocess.run(["ip", "netns", "delete", f"{made.prefix}-{name}"], check=True, timeout=30)
