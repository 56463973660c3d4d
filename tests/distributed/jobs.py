"""Starting real ranks on loopback, with a timeout, and leaving none behind."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

BIN = Path(sys.executable).parent
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
}


class Ended(NamedTuple):
    codes: list[int]
    """The launcher's exit status, or each rank's where there is no launcher."""
    output: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _commands(launcher, ranks, arguments):
    """Each process to start, with its own variables."""
    port, program = free_port(), [sys.executable, *arguments]
    if launcher == "mpi":
        local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [([BIN / "mpiexec", *local, "-n", ranks, *program], {})]
    if launcher == "torch":
        local = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        return [([BIN / "torchrun", *local, f"--nproc-per-node={ranks}", *arguments], {})]
    if launcher == "jax":
        return [(program, {"TEST_JAX_JOB": f"{port} {ranks} {rank}"}) for rank in range(ranks)]
    assert launcher == "torch by hand"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
    return [(program, {**shared, "RANK": rank}) for rank in range(ranks)]


def start_jax():
    """What a JAX program does first, if `launch` started it as one."""
    if "TEST_JAX_JOB" in os.environ:
        import jax

        port, ranks, rank = map(int, os.environ["TEST_JAX_JOB"].split())
        jax.distributed.initialize(
            f"127.0.0.1:{port}",
            ranks,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}",
        )


def launch(launcher, ranks, *arguments, timeout=240, **variables):
    """Run ``python ARGUMENTS`` as a job, and wait for all of it."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    shared = {
        **os.environ,
        **LOOPBACK,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
        "JAX_PLATFORMS": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": 3,
        "AGNOSTIC_DISTRIBUTED_TIMEOUT": 90,
        **variables,
    }
    started, deadline = [], time.monotonic() + timeout
    with tempfile.TemporaryFile("w+") as output:
        try:
            for command, own in _commands(launcher, ranks, arguments):
                environment = {name: str(x) for name, x in {**shared, **own}.items()}
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                started.append(psutil.Popen(list(map(str, command)), env=environment, **streams))
            codes = [int(x.wait(max(deadline - time.monotonic(), 0.1))) for x in started]
        except psutil.TimeoutExpired:
            codes = None
        finally:
            for process in started:
                _end(process)
        output.seek(0)
        text = output.read()
    assert codes is not None, f"The job was still running after {timeout} s:\n{text[-4000:]}"
    return Ended(codes, text)


def succeed(*arguments, **options):
    """The output of a job that has to end well."""
    ended = launch(*arguments, **options)
    assert not any(ended.codes), ended.output[-6000:]
    return ended.output


def _end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
