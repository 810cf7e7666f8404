"""Two hosts, as network namespaces on this machine, launched from a hostfile with --no_ssh and with pdsh.

Each launcher's run has its link cut, must end on both hosts in time, is resumed by the same command, and
must then equal two ranks on one host bit for bit. It needs root, iproute2, pdsh and openssh-server.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks.shared.common import ROOT, flags, metrics, run

ADDRESSES, LINK, TIMEOUT = ("10.231.0.1", "10.231.0.2"), "dsclip0", 10
SPACES = [f"dsclip-{os.getpid()}-{host}" for host in range(2)]
TRAINING = {"ds_config": "cpu", "steps": 60, "queue.size": 100, "save.every": 10, "timeout": TIMEOUT}
VARIABLES = {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def on(host: int, *command: object) -> list[str]:
    return ["ip", "netns", "exec", SPACES[host], *map(str, command)]


def processes(host: int) -> list[str]:
    return run(["ip", "netns", "pids", SPACES[host]]).split()


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


@contextmanager
def hosts(folder: Path) -> Iterator[None]:
    """Both namespaces, each with an sshd that takes only a key made here."""
    run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", folder / "key"])
    Path("/run/sshd").mkdir(exist_ok=True)
    sshd = ["/usr/sbin/sshd", "-f", "/dev/null", "-h", folder / "key", f"-oAuthorizedKeysFile={folder}/key.pub"]
    sshd += ["-oStrictModes=no", "-oPasswordAuthentication=no", "-oPidFile=none", "-oUsePAM=yes"]
    # DeepSpeed and pdsh both call ssh by name.
    options = f"-i {folder}/key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=ERROR"
    (folder / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {options} -oServerAliveInterval=5 "$@"\n')
    (folder / "ssh").chmod(0o755)
    for space in SPACES:
        run(["ip", "netns", "add", space])
    try:
        run(on(0, "ip", "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", SPACES[1]))
        for host, address in enumerate(ADDRESSES):
            for words in (f"address add {address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                run(on(host, "ip", *words.split()))
            run(on(host, *sshd))
        yield
    finally:
        for host, space in enumerate(SPACES):
            subprocess.run(["kill", "-9", *processes(host)], capture_output=True)
            run(["ip", "netns", "delete", space])


def launch(kind: str, folder: Path) -> list[subprocess.Popen]:
    start = ["deepspeed", "--hostfile", folder / "hostfile", "--master_addr", ADDRESSES[0]]
    rest = [ROOT / "dsclip/train.py", *flags(TRAINING | {"out": folder / kind})]
    commands = [on(0, *start, *rest)]
    if kind == "no_ssh":
        commands = [on(host, *start, "--no_ssh", "--node_rank", host, *rest) for host in range(2)]
    variables = os.environ | VARIABLES | {"PATH": f"{folder}:{os.environ['PATH']}"}
    with (folder / f"{kind}.log").open("a") as log:
        return [subprocess.Popen(c, cwd=folder, env=variables, stdout=log, stderr=log) for c in commands]


def try_launcher(kind: str, folder: Path) -> None:
    def training() -> bool:
        lines = (Path(f"/proc/{pid}/cmdline") for host in range(2) for pid in processes(host))
        return any(b"--local_rank" in subprocess.run(["cat", line], capture_output=True).stdout for line in lines)

    launchers, log = launch(kind, folder), folder / f"{kind}.log"
    wait_until(lambda: any(folder.glob(f"{kind}/checkpoints/step-*")) or launchers[0].poll() is not None)
    assert training(), log.read_text()
    run(on(1, "ip", "link", "set", LINK, "down"))
    cut = time.monotonic()
    wait_until(lambda: not training(), TIMEOUT + 10)
    ended = time.monotonic() - cut
    run(on(1, "ip", "link", "set", LINK, "up"))
    for launcher in launchers:
        launcher.wait(120)
    assert "Contact with another rank was lost" in log.read_text(), log.read_text()
    assert not any(launcher.wait(300) for launcher in launch(kind, folder)), log.read_text()
    assert "resuming after step" in log.read_text()
    one, two = (folder / name for name in ("one-host", kind))
    assert [row["loss"] for row in metrics(one)] == [row["loss"] for row in metrics(two)]
    assert len({(out / "model/open_clip_model.safetensors").read_bytes() for out in (one, two)}) == 1
    print(f"{kind}: both ranks ended {ended:.0f} s after the cut (--timeout {TIMEOUT}), resumed, and equal one host.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name, hosts(folder := Path(name)):
        (folder / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        exported = VARIABLES | {"PATH": os.environ["PATH"]}  # pdsh forwards only what this file lists
        (folder / ".deepspeed_env").write_text("".join(f"{key}={value}\n" for key, value in exported.items() if value))
        alone = [
            "deepspeed",
            "--num_gpus",
            2,
            ROOT / "dsclip/train.py",
            *flags(TRAINING | {"out": folder / "one-host"}),
        ]
        run(alone, **VARIABLES | {"GLOO_SOCKET_IFNAME": "lo"})
        for kind in ("no_ssh", "pdsh"):
            try_launcher(kind, folder)


if __name__ == "__main__":
    main()
