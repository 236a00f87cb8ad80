"""The processes of a launch: starting them, sharing work out, and collecting it again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env

from .errors import PrismeError
from .storage import exclusive, remove_partials
from .terminal import progress

T = TypeVar("T")
R = TypeVar("R")

WAIT_SECONDS = 24 * 3600  # for work that jobs running side by side all need
# The other ranks wait while the first waits for another job, and then builds the data itself.
_TIMEOUT = timedelta(seconds=WAIT_SECONDS, hours=8)


def world() -> PartialState:
    """Accelerate's view of this launch. It connects the ranks on first use."""
    in_lockstep()
    # Unless they are told that they are on CPUs, ranks do not connect.
    is_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    return PartialState(cpu=is_cpu, timeout=_TIMEOUT)


def require_world_size(expected: int | None) -> None:
    """A misconfigured launch runs unconnected copies, and says nothing."""
    expected = expected or int(os.environ.get("WORLD_SIZE", 1))
    found = world().num_processes
    if found != expected:
        raise PrismeError(
            f"expected {expected} connected processes, but found {found}; "
            "launch with a file from configs/accelerate/"
        )


def node_count() -> int:
    return max(1, world().num_processes // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@cache
def in_lockstep() -> bool:
    """Whether an FSDP config launched this: then every rank must make the same backbone calls.

    We shard the frozen backbone ourselves, and hide the request from Accelerate. It would shard
    the editor too, and Muon needs whole matrices.
    """
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


def map_shared(work: Callable[[T], R], things: Sequence[T], label: str = "") -> list[R]:
    """`work` on every thing, once, and the results in order on all ranks. `label` adds a bar."""
    state = world()
    is_shared_out = state.num_processes > 1 and not in_lockstep()
    mine = list(enumerate(things))
    mine = mine[state.process_index :: state.num_processes] if is_shared_out else mine
    done = [(number, work(thing)) for number, thing in (progress(label, mine) if label else mine)]
    numbered = dict(gather_object(done) if is_shared_out else done)
    return [numbered[number] for number in range(len(things))]


def on_first_rank(work: Callable[[], R]) -> R:
    """Run `work` once. Every rank gets its result, or its refusal."""
    if world().num_processes == 1:
        return work()
    outcome: list[tuple[R | None, PrismeError | None]] = [(None, None)]
    if world().is_main_process:
        try:
            outcome = [(work(), None)]
        except PrismeError as error:
            outcome = [(None, error)]
    result, refusal = broadcast_object_list(outcome)[0]
    if refusal:
        raise refusal
    return result


@contextmanager
def claimed(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Keep other launches out of a folder."""
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(exclusive(folder, wait_seconds))
            remove_partials(folder)

        on_first_rank(claim)
        yield
