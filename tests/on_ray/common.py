import ipaddress
import re
import sys
from pathlib import Path

from onediff_sd.cluster.joining import PRIVATE

STRACE = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s", 0, "-o", "trace"]
CLUSTER = """
import os, sys
from onediff_sd.cluster import joining
with joining.private(1, "cpu"):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


def traced(call):
    """The internet addresses of these system calls."""
    lines = [line for line in Path("trace").read_text().splitlines() if re.search(rf" {call}\(.*AF_INET", line)]
    addresses = [ipaddress.ip_address(re.search(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', line)[1]) for line in lines]
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def assert_only_loopback():
    assert traced("bind") and traced("connect")
    assert [address for address in traced(r"\w+") if not address.is_loopback] == []


def running_cluster(start, **more_env):
    """A cluster with one CPU: its process, its address, and the environment of those who join it."""
    process = start(sys.executable, "-c", CLUSTER, log=Path("cluster"), **more_env)
    address, token = process.stdout.readline().split()
    return process, address, PRIVATE | {"RAY_AUTH_TOKEN": token}
