"""Real gloo ranks on 127.0.0.1, forked, or started by `accelerate launch` with a shipped config."""

import json
import signal
from functools import partial

import pytest
import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from forking import finished, forked
from safetensors.torch import load_file
from support import ROOT, SMALL_RUN, finish, free_port, read_jsonl, start
from toy import Toy, main

from prisme_hf import ranks


def shipped_config(kind):
    return ["--config_file", str(ROOT / f"configs/accelerate/{kind}.yaml")]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    finished(partial(main, folder := tmp_path_factory.mktemp("two")), ranks=2)
    return folder


def test_two_ranks_match_one(two_ranks, tmp_path):
    alone, together = Toy(tmp_path), json.loads((two_ranks / "result.json").read_text())
    torch.testing.assert_close(
        load_file(two_ranks / "final.safetensors"), dict(alone.train()), atol=2e-4, rtol=0
    )
    assert together["world_size"] == 2 and together["stream_hash"] == alone.record["stream_hash"]
    assert [identifier for identifier, _ in together["predictions"]] == [
        e.id for e in alone.examples
    ]


def test_a_sharded_backbone_trains_the_same_editor(base, prisme, tmp_path, monkeypatch):
    study = ["run", "smoke", "systems=[frozen,prisme]", f"backbone.pretrained={base}"]
    study += ["--stage", "data", "--stage", "D", "--out"]
    prisme(*study, tmp_path / "whole")

    def rank():
        ranks.in_lockstep.cache_clear()  # it was the parent's
        prisme(*study, tmp_path / "sharded")

    # Accelerate turns the config into an environment, in which forks stand in for new processes.
    monkeypatch.setattr("torch.distributed.run.run", lambda _: finished(rank, ranks=2))
    arguments = [*shipped_config("fsdp"), "--num_processes", "2", "-m", "prisme_hf"]
    launch_command(launch_command_parser().parse_args(arguments))
    whole, sharded = (
        load_file(tmp_path / run / "seed-1/prisme/adapter_model.safetensors")
        for run in ("whole", "sharded")
    )
    assert not (tmp_path / "sharded/states").exists()
    torch.testing.assert_close(sharded, whole, atol=5e-3, rtol=0)


def test_killing_one_rank_loses_nothing(two_ranks, tmp_path):
    (first, second), _ = forked(partial(main, tmp_path), ranks=2, FAULT="second-rank")
    assert first and second == -signal.SIGKILL
    assert "resuming after step 4" in finished(partial(main, tmp_path), ranks=2)
    assert (tmp_path / "final.safetensors").read_bytes() == (
        two_ranks / "final.safetensors"
    ).read_bytes()


def test_a_study_on_two_machines(prisme, tmp_path):
    study = ["run", *SMALL_RUN, "evaluation.items=20", "evaluation.latency_items=1"]
    study += ["evaluation.oracle1_items=2", "--out", tmp_path]
    prisme(*study, "--stage", "data")
    launch = ["-m", "accelerate.commands.launch", *shipped_config("cpus")]
    launch += ["--main_process_port", free_port(), "--num_machines", 2, "--machine_rank"]
    program = ["-m", "prisme_hf", *study, "--world-size", 2]
    places = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    for node in [start(*launch, rank, *program, **places) for rank in (0, 1)]:
        finish(node)
    stages = json.loads((tmp_path / "seed-1/prisme/training.json").read_text())["stages"]
    assert stages["B"]["world_size"] == stages["C"]["world_size"] == 2
    assert stages["B"]["node_seconds"] == pytest.approx(2 * stages["B"]["seconds"])
    ids = [row["id"] for row in read_jsonl(tmp_path / "predictions/dev_iid/frozen.jsonl")]
    assert len(ids) == len(set(ids)) == 20


def test_a_launch_that_connected_nothing_is_refused(prisme, tmp_path):
    prisme(
        "run",
        "smoke",
        "--out",
        tmp_path,
        "--world-size",
        2,
        refused="expected 2 connected processes",
    )


def test_ranks_outwait_a_first_rank_that_waits_for_another_job(monkeypatch):
    monkeypatch.setattr(ranks, "PartialState", lambda **options: options)
    assert ranks.world()["timeout"].total_seconds() > ranks.WAIT_SECONDS
