"""Runs the image's command without a container engine. Usage, as root: tests/containers.py BINARY

Each "container" is a process with its own mounts, host name and network. Its user, command, environment and health
check come from the Dockerfile, and the rest from the compose files and the StatefulSet. The machine stays as it was.
"""

import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
FILES = ROOT / "deploy/containers"
PASSWORD = "a first password"
Mounts = dict[str, Path]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def eventually(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"timed out until {what}"
        time.sleep(0.1)


def last_stage() -> dict[str, str]:
    """The instructions of the Dockerfile's last stage, by their keywords."""
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").rsplit("\nFROM ", 1)[1]
    lines = [line.split(" ", 1) for line in stage.splitlines() if line and not line.startswith("#")]
    return {line[0]: line[-1] for line in lines}


IMAGE = last_stage()
# None is used twice, because a stopped container's network can outlive it and would answer for its successor.
ADDRESSES = (f"10.14.0.{number}" for number in range(2, 255))


class Container:
    def __init__(self, folder: Path, hostname: str, address: str, environment: dict[str, str], mounts: Mounts) -> None:
        self.address = address
        variables = [*shlex.split(IMAGE["ENV"]), *(f"{name}={value}" for name, value in environment.items())]
        user, group = IMAGE["USER"].split(":")
        self.as_user = ["setpriv", "--reuid", user, "--regid", group, "--clear-groups"]
        self.as_user += ["env", "-i", "PATH=/usr/local/bin:/usr/bin", *variables]
        script = [
            f"cd {folder} && mount -t tmpfs tmpfs /run && hostname {hostname}",
            *(
                f"mkdir {name} {name}.work && mount -t overlay overlay -o lowerdir=/{name},upperdir={name},workdir={name}.work /{name}"
                for name in ("etc", "usr", "var")
            ),
            f"cat {folder.parent}/hosts >>/etc/hosts && install {BINARY} /usr/local/bin/keelmq",
            IMAGE["RUN"],
            f"mount -t tmpfs -o uid={user},gid={group},mode=700 tmpfs {IMAGE['VOLUME']}",
            *(f"mkdir -p $(dirname {target}) && cp -rT {source} {target}" for target, source in mounts.items()),
            f"ip link add eth0 type veth peer name {hostname} netns {os.getpid()}",
            f"ip link set lo up && ip address add {self.address}/24 dev eth0 && ip link set eth0 up",
            f"nsenter --net -t {os.getpid()} ip link set {hostname} master bridge0 up",
            "cd / && exec " + shlex.join([*self.as_user, *json.loads(IMAGE["ENTRYPOINT"]), *json.loads(IMAGE["CMD"])]),
        ]
        folder.mkdir()
        # A failure in the middle of a line must end the script too.
        text = "\n".join(f"{{ {line}; }} || exit" for line in script)
        self.process = subprocess.Popen(["unshare", "--mount", "--net", "--uts", "sh", "-c", text], stdout=subprocess.PIPE, text=True)

    def wait_until_ready(self) -> None:
        assert self.process.stdout and " ready on 0.0.0.0:1414" in self.process.stdout.readline()

    def execute(self, *command: str) -> "subprocess.CompletedProcess[str]":
        """As `docker exec` does."""
        inside = ["nsenter", "--mount", "--net", "--uts", "-t", str(self.process.pid)]
        return subprocess.run([*inside, *self.as_user, *command], capture_output=True, text=True, check=False)

    def is_healthy(self) -> bool:
        return self.execute(*json.loads(IMAGE["HEALTHCHECK"].split("CMD", 1)[1])).returncode == 0

    def answers(self, path: str, headers: dict[str, str] | None = None) -> bool:
        request = urllib.request.Request(f"http://{self.address}:9443{path}", headers=headers or {})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10):
                return True
        except OSError:
            return False

    def stop(self) -> int:
        self.process.terminate()
        self.process.communicate()
        return self.process.returncode


class Containers(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(FILES, self.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("secrets"))
        self.secrets = self.folder / "secrets"
        self.secrets.mkdir()
        (self.secrets / "admin-password").write_text(PASSWORD + "\n")
        run(BINARY, "group", "key", self.secrets / "group-key")
        (self.secrets / "group-key").chmod(0o644)

    def start(self, members: list[tuple[str, dict[str, str], Mounts]], domain: str = "") -> list[Container]:
        addresses = {name: next(ADDRESSES) for name, _, _ in members}
        (self.folder / "hosts").write_text("".join(f"{address} {name}{domain}\n" for name, address in addresses.items()))
        containers = [Container(self.folder / name, name, addresses[name], *rest) for name, *rest in members]
        for container in containers:
            self.addCleanup(self.remove, container)
        for container in containers:
            container.wait_until_ready()
            eventually("it is healthy", container.is_healthy)
        return containers

    def remove(self, container: Container) -> None:
        self.assertEqual(container.process.poll() if container.process.returncode is not None else container.stop(), 0)

    def compose(self, file: str) -> list[Container]:
        project = json.loads(run("docker-compose", "-f", self.folder / file, "config", "--format", "json"))
        members = []
        for name, service in project["services"].items():
            mounts = {volume["target"]: Path(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"}
            mounts |= {f"/run/secrets/{secret['source']}": Path(project["secrets"][secret["source"]]["file"]) for secret in service["secrets"]}
            members.append((service.get("hostname", name), service["environment"], mounts))
        return self.start(members)

    def client(self, containers: list[Container], *arguments: str) -> str:
        servers = ",".join(container.address for container in containers)
        login = ["--user", "admin", "--password-file", str(self.secrets / "admin-password"), "--allow-clear-password"]
        return run(BINARY, *arguments, "--server", servers, *login)

    def survives_the_leader(self, containers: list[Container]) -> None:
        for container in containers:
            eventually("it is in sync", lambda container=container: container.answers("/readyz"))  # type: ignore[misc]
        self.client(containers, "put", "ORDERS", "--body", "order 17")
        [leader] = [container for container in containers if container.answers("/leaderz")]
        self.assertEqual(leader.stop(), 0)
        self.assertEqual(self.client(containers, "get", "ORDERS"), "order 17\n")

    def test_a_client_outside_logs_in_to_one_broker(self) -> None:
        [broker] = self.compose("compose.yaml")
        self.client([broker], "put", "ORDERS", "--body", "order 17")
        self.assertIn("CURDEPTH(1)", self.client([broker], "mqsc", "-e", "DISPLAY QLOCAL(ORDERS) CURDEPTH"))
        self.assertEqual(broker.execute("keelmq", "get", "ORDERS").stdout, "order 17\n")
        login = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        self.assertTrue(broker.answers("/keelmq/v1/status", {"Authorization": f"Basic {login}"}))
        self.assertFalse(broker.answers("/keelmq/v1/status"))
        stranger = subprocess.run([BINARY, "browse", "ORDERS", "--server", broker.address], capture_output=True, text=True, check=False)
        self.assertIn("2035", stranger.stderr)

    def test_the_compose_file_of_a_group(self) -> None:
        self.survives_the_leader(self.compose("compose.group.yaml"))

    def test_the_stateful_set(self) -> None:
        run("kubernetes-validate", "--strict", FILES / "kubernetes.yaml")
        *_, stateful_set = yaml.safe_load_all((FILES / "kubernetes.yaml").read_text())
        spec: dict[str, Any] = stateful_set["spec"]
        [container] = spec["template"]["spec"]["containers"]
        environment = {variable["name"]: variable["value"] for variable in container["env"]}
        mounts = {mount["mountPath"]: self.folder / mount["name"] for mount in container["volumeMounts"] if mount["name"] != "data"}
        members = [(f"{stateful_set['metadata']['name']}-{number}", environment, mounts) for number in range(spec["replicas"])]
        self.survives_the_leader(self.start(members, f".{spec['serviceName']}"))


if __name__ == "__main__":
    BINARY = Path(sys.argv[1]).resolve()
    if sys.argv[2:] != ["inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-B", __file__, str(BINARY), "inside"])
    # Without a MAC address of its own, a bridge changes it as ports come and go.
    run("sh", "-ec", "ip link add bridge0 address 02:00:00:00:00:01 type bridge; ip address add 10.14.0.1/24 dev bridge0; ip link set bridge0 up")
    unittest.main(argv=sys.argv[:1])
