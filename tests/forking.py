"""Processes that can be ranks, or be killed, and that start with every library imported."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from accelerate.state import AcceleratorState
from support import free_port


def forked(work, ranks=1, **environment):
    """Call `work` in so many processes. Returns their exit codes, and all that they said."""
    if ranks > 1:
        environment |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def run(rank, log):
        own = environment | ({"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {})
        os.environ |= {name: str(value) for name, value in own.items()}
        AcceleratorState._reset_state(reset_partial_state=True)  # it was the parent's
        sys.stdout = sys.stderr = Path(log).open("a", buffering=1)  # noqa: SIM115
        work()

    with tempfile.NamedTemporaryFile("r") as log:
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=run, args=(rank, log.name)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout=200)
            process.kill()
        return [process.exitcode for process in processes], log.read()


def finished(work, ranks=1):
    codes, said = forked(work, ranks)
    assert codes == [0] * ranks, said
    return said
