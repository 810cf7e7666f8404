"""Cuts the link between two hosts, which are network namespaces on this machine, launched with --no_ssh and with pdsh.

Each run must end on both hosts in time, resume by the same command, and then equal two ranks on one host bit for bit.
The script needs root, iproute2, pdsh and openssh-server.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import flags, metrics, run

ADDRESSES, LINK, TIMEOUT = ("10.231.0.1", "10.231.0.2"), "dsclip0", 10
NAMESPACES = [f"dsclip-{os.getpid()}-{host}" for host in range(2)]
TRAINING = {"ds_config": "cpu", "steps": 60, "queue.size": 100, "save.every": 10, "timeout": TIMEOUT}
VARIABLES = {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def on_host(host: int, *command: object) -> list[str]:
    """Returns the command line that runs `command` in this host's namespace."""
    return ["ip", "netns", "exec", NAMESPACES[host], *map(str, command)]


def processes(host: int) -> list[str]:
    """Returns the ids of the processes in this host's namespace."""
    return run(["ip", "netns", "pids", NAMESPACES[host]]).split()


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


@contextmanager
def hosts(folder: Path) -> Iterator[None]:
    """Creates both namespaces, each with an sshd that accepts only a key made here, and removes them afterwards."""
    run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", folder / "key"])
    Path("/run/sshd").mkdir(exist_ok=True)
    sshd = ["/usr/sbin/sshd", "-f", "/dev/null", "-h", folder / "key", f"-oAuthorizedKeysFile={folder}/key.pub"]
    sshd += ["-oStrictModes=no", "-oPasswordAuthentication=no", "-oPidFile=none", "-oUsePAM=yes"]
    # DeepSpeed and pdsh both call ssh by name.
    options = f"-i {folder}/key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=ERROR"
    (folder / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {options} -oServerAliveInterval=5 "$@"\n')
    (folder / "ssh").chmod(0o755)
    for namespace in NAMESPACES:
        run(["ip", "netns", "add", namespace])
    try:
        run(on_host(0, "ip", "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", NAMESPACES[1]))
        for host, address in enumerate(ADDRESSES):
            for words in (f"address add {address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                run(on_host(host, "ip", *words.split()))
            run(on_host(host, *sshd))
        yield
    finally:
        for host, namespace in enumerate(NAMESPACES):
            subprocess.run(["kill", "-9", *processes(host)], capture_output=True)
            run(["ip", "netns", "delete", namespace])


def launch(launcher_name: str, folder: Path) -> list[subprocess.Popen]:
    """Starts the run with `no_ssh` or `pdsh`, and returns the launchers' processes."""
    launcher = ["deepspeed", "--hostfile", folder / "hostfile", "--master_addr", ADDRESSES[0]]
    program = [ROOT / "dsclip/train.py", *flags(TRAINING | {"out": folder / launcher_name})]
    commands = [on_host(0, *launcher, *program)]
    if launcher_name == "no_ssh":
        commands = [on_host(host, *launcher, "--no_ssh", "--node_rank", host, *program) for host in range(2)]
    variables = os.environ | VARIABLES | {"PATH": f"{folder}:{os.environ['PATH']}"}
    with (folder / f"{launcher_name}.log").open("a") as log:
        return [subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log) for command in commands]


def try_launcher(launcher_name: str, folder: Path) -> None:
    """Starts a run, cuts its link, resumes it, and compares the result with that of one host."""

    def is_training() -> bool:
        command_lines = (Path(f"/proc/{pid}/cmdline") for host in range(2) for pid in processes(host))
        return any(
            b"--local_rank" in subprocess.run(["cat", path], capture_output=True).stdout for path in command_lines
        )

    launchers, log = launch(launcher_name, folder), folder / f"{launcher_name}.log"
    wait_until(lambda: any(folder.glob(f"{launcher_name}/checkpoints/step-*")) or launchers[0].poll() is not None)
    assert is_training(), log.read_text()
    run(on_host(1, "ip", "link", "set", LINK, "down"))
    cut_at = time.monotonic()
    wait_until(lambda: not is_training(), TIMEOUT + 10)
    seconds_to_end = time.monotonic() - cut_at
    run(on_host(1, "ip", "link", "set", LINK, "up"))
    for launcher in launchers:
        launcher.wait(120)
    assert "Contact with another rank was lost" in log.read_text(), log.read_text()
    assert not any(launcher.wait(300) for launcher in launch(launcher_name, folder)), log.read_text()
    assert "resuming after step" in log.read_text()
    one_host, two_hosts = (folder / name for name in ("one-host", launcher_name))
    assert [row["loss"] for row in metrics(one_host)] == [row["loss"] for row in metrics(two_hosts)]
    assert len({(out / "model/open_clip_model.safetensors").read_bytes() for out in (one_host, two_hosts)}) == 1
    print(f"{launcher_name}: both ranks ended {seconds_to_end:.0f} s after the cut (--timeout {TIMEOUT}),", end=" ")
    print("resumed, and equal one host.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, hosts(folder := Path(name)):
        (folder / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        exported = VARIABLES | {"PATH": os.environ["PATH"]}  # pdsh forwards only what this file lists
        (folder / ".deepspeed_env").write_text("".join(f"{key}={value}\n" for key, value in exported.items() if value))
        one_host_command = [
            "deepspeed",
            "--num_gpus",
            2,
            ROOT / "dsclip/train.py",
            *flags(TRAINING | {"out": folder / "one-host"}),
        ]
        run(one_host_command, **VARIABLES | {"GLOO_SOCKET_IFNAME": "lo"})
        for launcher_name in ("no_ssh", "pdsh"):
            try_launcher(launcher_name, folder)


if __name__ == "__main__":
    main()
