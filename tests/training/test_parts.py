"""The stream, the optimiser, stored states, the chunked loss, LoRA's size and calibration."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, tiny_lm
from toy import Toy

from prisme_hf.data.rows import TokenRows
from prisme_hf.evaluation.generation import predict
from prisme_hf.evaluation.prediction import summarise
from prisme_hf.inference.system import Dial
from prisme_hf.training import states
from prisme_hf.training import teacher_forcing as forcing
from prisme_hf.training.calibration import Outcome, _depth_matters, calibrate, choose
from prisme_hf.training.control import ControllerObjective
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import TrainingContext, make_optimiser, train
from prisme_hf.training.lora import lora_of_size
from prisme_hf.training.optimiser import orthogonalise
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.sampled_softmax import HeadSampler
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows
from prisme_hf.training.weighing import weigh

ROWS = TokenRows.from_pairs([([1 + n] * (2 + n % 7), [n] * (1 + n % 3)) for n in range(24)])
DEPTHS = np.arange(24) % 4 + 1


def drawn(step):
    return np.concatenate([part.batch.rows for part in step.parts])


@given(st.integers(0, 99), st.sampled_from([1, 3, 8, 24]), st.integers(1, 60))
def test_an_epoch_has_each_row_once_and_weights_add_up(seed, batch_size, micro_tokens):
    recipe = Recipe(steps=48, batch_size=batch_size, micro_tokens=micro_tokens, prompt_weight=0.25)
    stream = Stream(TrainingRows(ROWS), recipe, [1, 2], seed)
    steps = [stream[step] for step in range(24 // batch_size)]
    assert sorted(np.concatenate([drawn(step) for step in steps])) == list(range(24))
    assert sum(part.weights.sum() for part in steps[0].parts) == pytest.approx(1.25)
    assert stream[47].digest == Stream(TrainingRows(ROWS), recipe, [1, 2], seed)[47].digest


@given(st.integers(0, 99), st.integers(2, 5), st.integers(1, 60))
def test_ranks_get_equal_shares_of_a_batch_however_long_its_rows(seed, ranks, micro_tokens):
    stream = Stream(TrainingRows(ROWS), Recipe(batch_size=12, micro_tokens=micro_tokens), [1], seed)
    shares = []
    for rank in range(ranks):
        state = SimpleNamespace(num_processes=ranks, process_index=rank)
        with patch("prisme_hf.training.stream.world", return_value=state):
            batches = [part.batch for part in stream[0].parts]
        assert all(len(b.rows) == 1 or b.mask.numel() <= micro_tokens for b in batches)
        shares.append(np.concatenate([batch.rows for batch in batches]))
    assert len(set(np.concatenate(shares))) == sum(map(len, shares)) == 12
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.integers(0, 99), st.sampled_from([2, 3, 6]))
def test_grouping_by_length_keeps_each_epochs_rows_and_saves_padding(seed, pool):
    def padded(length_pool):
        stream = Stream(
            TrainingRows(ROWS), Recipe(batch_size=4, length_pool=length_pool), [1], seed
        )
        batches = [drawn(stream[step]) for step in range(6)]
        assert sorted(np.concatenate(batches)) == list(range(24))
        return sum(ROWS.lengths[rows].max() for rows in batches)

    assert padded(pool) <= padded(1) and padded(6) < padded(1)


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_weight_decay_shrinks_hidden_matrices_and_nothing_else(optimiser):
    recipe = Recipe(optimiser=optimiser, learning_rate=0.1, weight_decay=0.5)
    objective = LanguageObjective(tiny_lm(), Stream(TrainingRows(ROWS), recipe, [1], 0))
    before = {name: weight.detach().clone() for name, weight in objective.named_parameters()}
    for weight in objective.parameters():
        weight.grad = torch.zeros_like(weight)
    make_optimiser(objective, recipe).step()
    for name, weight in objective.named_parameters():
        assert_close(weight, before[name] * (0.95 if "proj" in name else 1))


def test_the_curriculum_ties_depth_to_budget_and_then_lets_go():
    stream = Stream(
        TrainingRows(ROWS, DEPTHS), Recipe(steps=40, batch_size=12, curriculum=0.5), [1, 2, 8], 0
    )
    too_deep = [
        DEPTHS[drawn(stream[step])].max() > stream[step].parts[0].budget for step in range(40)
    ]
    assert not any(too_deep[:20]) and any(too_deep[20:])


def test_short_rows_come_first_and_then_all():
    stream = Stream(TrainingRows(ROWS), Recipe(steps=12, batch_size=24, short_first=0.5), [1], 0)
    longest = [ROWS.lengths[drawn(stream[step])].max() for step in range(12)]
    assert longest == sorted(longest) and longest[0] <= np.quantile(ROWS.lengths, 0.25)
    assert sorted(drawn(stream[6])) == list(range(24))


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (8, 12)])
def test_muon_evens_out_singular_values(shape):
    gradients = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) * torch.arange(
        1, shape[1] + 1
    )
    values = torch.linalg.svdvals(orthogonalise(gradients))
    assert values.min() > 0.6 and values.max() < 1.3


@pytest.mark.parametrize("rank", [1, 4, 64])
def test_a_wide_matrix_is_orthogonalised_as_a_square_one_is(rank):
    """Zero columns change nothing, but send it through its Gram matrix."""
    torch.manual_seed(rank)
    square = torch.randn(3, 64, rank) @ torch.randn(3, rank, 64)
    wide = orthogonalise(torch.nn.functional.pad(square, (0, 64)))
    torch.testing.assert_close(wide[..., :64], orthogonalise(square), atol=2e-3, rtol=0)


@pytest.mark.parametrize("cap_gb", [1, 4e-6, 0])
def test_states_are_right_on_both_sides_of_the_cap(tmp_path, cap_gb):
    lm, batch = tiny_lm(), ROWS.batch(np.arange(24))
    store = StateStore(lm, ROWS, tmp_path, 2 * cap_gb, taps=2)
    assert store.stored_rows == {1: 24, 4e-6: 11, 0: 0}[cap_gb]
    expected = forcing.read_features(lm, batch, taps=2)[batch.mask]
    torch.testing.assert_close(store[batch][batch.mask].float(), expected, atol=4e-3, rtol=1e-3)


def test_states_are_computed_once_for_the_same_weights_tokens_and_dtype(tmp_path):
    def passes(lm, rows=ROWS, taps=1):
        calls = []
        lm.model.register_forward_hook(lambda *_: calls.append(1))
        StateStore(lm, rows, tmp_path, 1, taps)
        return len(calls)

    assert passes(tiny_lm()) and not passes(tiny_lm())
    assert passes(tiny_lm(seed=1)) and passes(tiny_lm().bfloat16()) and passes(tiny_lm(), ROWS[1:])
    assert passes(tiny_lm(), taps=2)
    for shard in tmp_path.iterdir():
        shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    assert passes(tiny_lm()) and not passes(tiny_lm())
    for shard in tmp_path.iterdir():
        os.truncate(shard, 100)
    assert passes(tiny_lm())


def test_two_jobs_in_one_folder_compute_each_shard_once(monkeypatch, tmp_path):
    monkeypatch.setattr(states, "SHARD_TOKENS", 32)
    write, written, both_are_busy = StateStore._write, [], Barrier(2, timeout=60)

    def recording(store, rows, path):
        written.append(path)
        if len(written) <= 2:
            both_are_busy.wait()
        return write(store, rows, path)

    monkeypatch.setattr(StateStore, "_write", recording)
    with ThreadPoolExecutor(2) as jobs:
        first, second = jobs.map(
            lambda lm: StateStore(lm, ROWS, tmp_path, 1, taps=1), [tiny_lm(), tiny_lm()]
        )
    assert len(written) == len(set(written)) == len(first.shards) > 2
    assert_close(first.shards, second.shards)
    assert first.cost == second.cost


@pytest.mark.parametrize("head_learns", [False, True])
def test_the_chunked_loss_equals_the_plain_one(monkeypatch, head_learns):
    lm = tiny_lm("gemma2").requires_grad_(head_learns)
    hidden = torch.randn(10, 32, requires_grad=True)
    learning = [hidden, lm.lm_head.weight] if head_learns else [hidden]
    targets, weights, results = torch.arange(10), torch.rand(10), []
    for logits in (2**24, 3 * 64):
        monkeypatch.setattr(forcing, "LOGITS_AT_ONCE", logits)
        loss = forcing.weighted_loss(lm, hidden, targets, weights)
        results.append((loss, *torch.autograd.grad(loss, learning)))
    assert_close(*results)


def test_stage_a_as_on_a_gpu_is_compiled_once_and_learns_the_same(monkeypatch, tmp_path):
    precisions = []

    def backend(graph, _):
        precisions.append(torch.get_float32_matmul_precision())
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    rows = TokenRows.from_pairs([([1, 2, 3, 4, 5] + [n] * n, [n, 0]) for n in range(1, 13)])
    recipe = Recipe(steps=4, batch_size=3)
    heads = []
    for is_tuned in (False, True):
        lm = tiny_lm()
        stream = Stream(TrainingRows(rows), recipe, [1], 0)
        objective = LanguageObjective(lm, stream, is_tuned_for_gpus=is_tuned)
        train(objective, recipe, TrainingContext(tmp_path / str(is_tuned), "A"))
        heads.append(lm.lm_head.weight)
    assert_close(*heads)
    assert precisions == ["high"] and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("parameters", [3_000, 20_011])
def test_lora_is_matched_to_two_percent(architecture, parameters):
    trained, _ = lora_of_size(tiny_lm(architecture), parameters).get_nb_trainable_parameters()
    assert trained == pytest.approx(parameters, rel=0.02)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"), Recipe(steps=120, batch_size=16, learning_rate=0.01))
    toy.train()
    weigh(toy.system.model, toy.objective.states[0])
    return toy, toy.objective.stream.data.examples


def test_the_editor_learns_and_the_controller_foresees_it(trained, tmp_path):
    toy, rows = trained
    before, after = map(
        summarise,
        predict(toy.system, toy.examples, [Dial("uniform", 0), Dial("uniform", 2)]).values(),
    )
    assert before["exact_match"] < 0.1 and after["exact_match"] > 0.8
    recipe = Recipe(steps=120, batch_size=32, learning_rate=0.02)
    objective = ControllerObjective(toy.system.model, TrainingRows(rows), recipe, 0)
    objective.prepare()
    untrained = objective((torch.arange(90), 1.0, 0))
    train(objective, recipe, TrainingContext(tmp_path, "controller"))
    assert objective((torch.arange(90), 1.0, 0)) < 0.3 * untrained


def test_calibration_predicts_what_generation_then_does(trained):
    toy, rows = trained
    chosen = calibrate(toy.system.model, rows)
    dials = [Dial(router, 8) for router in ("entropy", "norm", "value")]
    for dial, predictions in predict(toy.system, toy.examples, dials).items():
        measured = summarise(predictions)
        assert measured["exact_match"] == pytest.approx(
            chosen[dial.router]["exact_match"], abs=0.03
        )
        assert measured["mean_actions"] == pytest.approx(
            chosen[dial.router]["mean_actions"], abs=0.2
        )
    assert toy.system.dial() == Dial("value", 8)


def outcome(name, right, loss, actions, rows=1000):
    """Its rows have three tokens each, and those in the range `right` are right."""
    is_right = torch.isin(torch.arange(rows), torch.tensor(right))
    return Outcome({name: 1}, is_right, torch.full((rows,), 3 * loss), actions, 3 * rows)


@pytest.mark.parametrize(("rows", "chosen"), [(1, "four"), (2, "four"), (50, "eight")])
def test_the_same_loss_turns_the_router_off_only_if_many_rows_share_it(rows, chosen):
    eight, four = (outcome(name, range(70), 0.3, n, 100) for name, n in (("eight", 8), ("four", 4)))
    four.losses[-rows:] += 15 / rows
    assert four.costs.sum() > eight.costs.sum()
    assert choose([eight, four]).settings == {chosen: 1}


@pytest.mark.parametrize(
    ("rows", "gain", "chosen"), [(10, 0.1, "one"), (10, 0.5, "eight"), (100, 0.1, "eight")]
)
def test_a_few_rows_must_gain_more_to_earn_actions(rows, gain, chosen):
    right = range(rows * 8 // 10)
    outcomes = [outcome("eight", right, 0.1, 8, rows), outcome("one", right, 0.1 + gain, 1, rows)]
    assert choose(outcomes).settings == {chosen: 1}


@pytest.mark.parametrize(
    ("rival", "chosen"),
    [
        (outcome("timid", range(520), 0.45, 1), "eight"),  # its loss is low, and its answers wrong
        (outcome("hasty", range(635), 0.55, 2), "eight"),  # 15 rows lost, and none won
        (outcome("unlucky", range(45, 680), 0.555, 3), "eight"),  # 45 lost, and 30 won
        (outcome("fortunate", range(30, 680), 0.55, 1), "eight"),  # 30 lost, and 30 won
        (outcome("close", range(646), 0.555, 3), "close"),
        (outcome("unsure", range(650), 0.6, 3), "eight"),
        (outcome("lucky", range(670), 0.56, 7), "eight"),
    ],
)
def test_calibration_gives_up_neither_accuracy_for_loss_nor_actions_for_noise(rival, chosen):
    assert choose([outcome("eight", range(650), 0.55, 8), rival]).settings == {chosen: 1}


def test_the_controller_keeps_up_with_a_smaller_budget_that_does_best():
    outcomes = [outcome("eight", range(650), 0.5, 8), outcome("cheap", range(650), 0.5, 1)]
    outcomes.append(outcome("right", range(675), 0.6, 2))
    assert choose(outcomes).settings == {"cheap": 1}
    assert choose(outcomes, best_budget=0.68).settings == {"right": 1}


@pytest.mark.parametrize(
    ("right_by_budget", "matters"),
    [([60] * 8, False), ([60, *[62] * 7], True), ([60, 66, *[61] * 6], True)],
)
def test_depth_matters_if_any_budget_clearly_beats_one_action(right_by_budget, matters):
    rows = torch.arange(100)
    rollout = {"row": rows, "is_last": rows >= 0, "is_open": rows >= 0}
    rollout["right"] = rows[:, None] < torch.tensor([0, *right_by_budget])
    assert _depth_matters(rollout | {"loss": torch.zeros(100, 9)}) == matters


@pytest.mark.parametrize("architecture", ["gemma2", "phi"])
def test_sampled_heads_add_up_to_the_whole_softmax(architecture):
    """With the head's own soft-cap, or its bias."""
    lm = tiny_lm(architecture, vocab_size=4096).requires_grad_(False)
    lm.lm_head.weight.mul_(0.3)
    if lm.lm_head.bias is not None:
        lm.lm_head.bias.normal_()
    hidden, targets = torch.randn(3, 32), torch.from_numpy(ROWS.row(0)[:3]).long()
    sampler = HeadSampler(lm, ROWS, others=512)
    heads = [sampler(ROWS[:2], step=step) for step in range(8)]
    assert all(len(head.ids) <= 768 for head in heads)
    assert len(torch.cat([head.ids for head in heads]).unique()) == 4096
    weights = torch.tensor([1.0, 0, 0])
    sampled = torch.stack([forcing.weighted_loss(lm, hidden, targets, weights, s) for s in heads])
    whole = forcing.weighted_loss(lm, hidden, targets, weights)
    assert_close(sampled.exp().mean(), whole.exp())
    scored = torch.stack([forcing.score_tokens(lm, hidden, targets, s)[0][0] for s in heads])
    assert_close(scored, sampled)
    assert HeadSampler(lm, ROWS, others=0)(ROWS) is None
