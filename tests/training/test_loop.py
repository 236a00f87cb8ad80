"""Nothing lost: interruptions, damage and caps."""

import errno
import os
import signal

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from forking import finished, forked
from safetensors.torch import load_file
from support import read_jsonl
from toy import RECIPE, Toy, main

from prisme_hf import PrismeError
from prisme_hf.errors import InterruptedRunError
from prisme_hf.storage import write_json
from prisme_hf.training import checkpoint
from prisme_hf.training.checkpoint import CHECKPOINT
from prisme_hf.training.clock import Cap
from prisme_hf.training.monitor import peak_flops


def assert_identical(a, b):
    torch.testing.assert_close(dict(a), dict(b), atol=0, rtol=0)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the processes that these tests compare themselves with."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, one_thread):
    return Toy(tmp_path_factory.mktemp("unbroken")).train()


def interrupted(folder, number=signal.SIGTERM):
    rarely = RECIPE.model_copy(update={"checkpoint_seconds": 1000})
    with pytest.raises(InterruptedRunError, match="saved after step 4"):
        Toy(folder, rarely).at_step(3, lambda: os.kill(os.getpid(), number)).train()
    return folder / CHECKPOINT


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_checkpoints_first_and_the_resume_is_exact(tmp_path, unbroken, number):
    interrupted(tmp_path, number)
    resumed = Toy(tmp_path).at_step(2, lambda: pytest.fail("it started again"))
    assert_identical(resumed.train(), unbroken)
    assert resumed.record["examples"] == RECIPE.steps * RECIPE.batch_size


def test_sigkill_in_the_middle_of_a_write(tmp_path, unbroken):
    codes, _ = forked(lambda: main(tmp_path), FAULT="mid-write")
    assert codes == [-signal.SIGKILL] and list(tmp_path.glob(".*.partial"))
    assert "resuming after step 4" in finished(lambda: main(tmp_path))
    assert_identical(load_file(tmp_path / "final.safetensors"), unbroken)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, unbroken, monkeypatch):
    before = interrupted(tmp_path).read_bytes()

    def no_space(_, path, __):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(PrismeError, match="No space left"):
        patch.setattr(checkpoint, "save_file", no_space)
        Toy(tmp_path).train()
    assert (tmp_path / CHECKPOINT).read_bytes() == before and not list(tmp_path.glob(".*"))
    assert_identical(Toy(tmp_path).train(), unbroken)


def test_a_truncated_checkpoint_is_named_and_left_alone(tmp_path):
    os.truncate(path := interrupted(tmp_path), 5000)
    with pytest.raises(PrismeError, match=r"checkpoint\.safetensors is damaged"):
        Toy(tmp_path).train()
    assert path.stat().st_size == 5000


def test_a_loss_that_is_not_finite_stops_before_it_is_saved(tmp_path, unbroken):
    toy = Toy(tmp_path)
    toy.at_step(3, lambda: toy.system.model.editor.marks.key.weight.data.fill_(torch.nan))
    with pytest.raises(PrismeError, match="not finite at step 4"):
        toy.train()
    assert_identical(Toy(tmp_path).train(), unbroken)


def test_another_trainers_mixed_precision_changes_nothing(tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    assert Accelerator(mixed_precision="bf16", cpu=True).native_amp
    assert_identical(Toy(tmp_path).train(), unbroken)


def test_a_changed_recipe_cannot_resume(tmp_path):
    interrupted(tmp_path)
    with pytest.raises(PrismeError, match="other settings"):
        Toy(tmp_path, RECIPE.model_copy(update={"learning_rate": 1})).train()


@pytest.mark.parametrize("spender", ["job", "neighbour"])
def test_a_cap_counts_time_spent_before_and_beside(tmp_path, spender):
    write_json(tmp_path / spender / "clock.json", {"seconds": 1800, "node_seconds": 3600})
    toy = Toy(tmp_path / "job")
    toy.train(cap=Cap(1.0, (tmp_path / "job", tmp_path / "neighbour")))
    assert not toy.record["complete"] and toy.record["steps"] == 0
    toy.train(cap=Cap(2.0, (tmp_path / "job", tmp_path / "neighbour")))
    assert toy.record["complete"]


def test_the_log_and_tensorboard_get_the_same_figures(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Toy(tmp_path).train(trackers=("tensorboard",))
    last = read_jsonl(tmp_path / "log.jsonl")[-1]
    board = events.EventAccumulator(str(tmp_path / "trackers")).Reload()
    assert last["step"] == RECIPE.steps and last["seconds_left"] == 0
    for name in ("loss", "tokens_per_second"):
        assert board.Scalars(name)[-1].value == pytest.approx(last[name], rel=1e-5)


def test_mfu_is_given_only_for_a_known_gpu():
    assert peak_flops("NVIDIA H100 80GB HBM3") == 989e12
    assert peak_flops("NVIDIA H100 PCIe") == 756e12
    assert peak_flops("Something else") is None
