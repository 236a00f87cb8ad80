"""Early stopping, the best checkpoint, and the choice of LoRA's rate."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_close, read_jsonl, tiny_lm

from prisme_hf.data.rows import TokenRows
from prisme_hf.training import clock
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import TrainingContext, train
from prisme_hf.training.lora import TunedObjective, lora_of_rank, train_at_best_rate
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.stream import Stream, TrainingRows
from prisme_hf.training.validation import best_check, has_stalled

ROWS = TokenRows.from_pairs([([1 + n, 2, 3], [1 + n % 3, 0]) for n in range(16)])
RECIPE = Recipe(steps=100, batch_size=4, check_every=2, patience=2, decay_share=0.2, warmup_steps=0)


def objective(recipe=RECIPE):
    lm = tiny_lm(num_hidden_layers=1)
    lora_of_rank(lm, 2)
    return LanguageObjective(lm, Stream(TrainingRows(ROWS), recipe, [1], 0), ROWS)


def checks(*scores):
    return [{"step": n, "exact_match": em, "loss": loss} for n, (em, loss) in enumerate(scores)]


def test_exact_match_decides_unless_it_is_mere_chance():
    assert best_check(checks((0.5, 1), (0.6, 2), (0.6, 1.5), (0.55, 0.9)))["step"] == 2
    assert best_check(checks((0.0, 1), (0.02, 2)))["step"] == 0


@pytest.mark.parametrize(
    ("last", "stalled"), [((0.5, 1), True), ((0.6, 3), False), ((0.1, 0.9), False)]
)
def test_a_record_of_either_kind_is_progress(last, stalled):
    assert has_stalled(checks((0.5, 1), (0.4, 2), last), patience=2) == stalled
    assert not has_stalled(checks((0.5, 1), (0.4, 2)), patience=2)


@pytest.mark.parametrize(
    ("exact_match", "losses", "steps"),
    [(0, [3, 1, 1.05, 1.2], 8), (0, [3, 1, 1.02, 1.05, 1], 10), (0.5, [3, 1, 1.05, 1.2, 1], 10)],
)
def test_a_loss_that_climbs_far_ends_training_with_no_decay(tmp_path, exact_match, losses, steps):
    trained = objective()
    trained.validate = iter((exact_match, loss) for loss in losses).__next__
    record = train(trained, RECIPE, TrainingContext(tmp_path, ""))
    assert (record["steps"], record["best"]["step"], record["complete"]) == (steps, 4, True)


@pytest.mark.parametrize("pause_at", [None, 4, 9])
def test_a_stall_ends_in_a_decay_and_the_best_weights_are_kept(tmp_path, pause_at):
    losses = iter([3, 1, 2, 2, 2])
    seen = []

    def scripted():
        trained = objective()

        def validate():
            seen.append({name: w.detach().clone() for name, w in trained.trained_weights().items()})
            return 0, next(losses)

        trained.validate = validate
        return trained

    if pause_at:
        assert not train(scripted(), RECIPE, TrainingContext(tmp_path, ""), pause_at)["complete"]
    record = train(last := scripted(), RECIPE, TrainingContext(tmp_path, ""))
    assert (record["steps"], record["best"]["step"], record["complete"]) == (10, 4, True)
    torch.testing.assert_close(last.trained_weights(), seen[1], atol=0, rtol=0)
    assert not all(torch.equal(seen[1][name], seen[-1][name]) for name in seen[1])
    assert read_jsonl(tmp_path / "log.jsonl")[-1]["learning_rate"] == RECIPE.learning_rate / 2


@pytest.mark.parametrize(("check_every", "misses"), [(10, 5), (20, 3), (25, 2), (500, 2)])
def test_a_tuned_lora_outlasts_a_lucky_early_check(check_every, misses):
    recipe = RECIPE.model_copy(update={"check_every": check_every})
    tuned = TunedObjective(tiny_lm(), Stream(TrainingRows(ROWS), recipe, [1], 0))
    history = checks((0.8, 1), *[(0.7, 2)] * misses)
    assert tuned.has_converged(history, patience=2)
    assert not tuned.has_converged(history[:-1], patience=2)


def test_validation_scores_are_those_of_the_models_own_logits():
    trained = objective()
    batch = ROWS.batch(np.arange(len(ROWS)))
    greedy = trained.lm.generate(batch.input_ids[:, :3], max_new_tokens=2, do_sample=False)
    greedy[::4, -1] += 1
    trained.validation = TokenRows.from_pairs([(row[:3], row[3:]) for row in greedy.tolist()])
    labels = greedy.masked_fill(torch.arange(5) < 3, -100)
    loss = trained.lm(greedy, labels=labels).loss.item()
    assert trained.validate() == pytest.approx((0.75, loss), rel=1e-4)


def test_the_chosen_rate_trains_as_if_no_other_had_been_tried(tmp_path):
    recipe = RECIPE.model_copy(update={"steps": 8, "optimiser": "adamw", "learning_rate": 0.02})
    searched = objective(recipe)
    record = train_at_best_rate(
        searched, [1e-6, 0.02, 1e30], TrainingContext(tmp_path / "search", "")
    )
    train(alone := objective(recipe), recipe, TrainingContext(tmp_path / "alone", ""))
    assert record["learning_rate"] == 0.02
    assert_close(searched.trained_weights(), alone.trained_weights())


@pytest.mark.parametrize(
    ("hours", "stalls", "steps"), [(32, False, 30), (32, True, 8), (1, False, 2), (999, False, 100)]
)
def test_an_allowance_covers_the_search_and_ends_in_a_decay(
    tmp_path, monkeypatch, hours, stalls, steps
):
    trained = objective()
    taken = []
    trained.register_forward_hook(lambda *_: taken.append(1))
    an_hour_a_step = SimpleNamespace(monotonic=float, process_time=lambda: 3600 * len(taken))
    monkeypatch.setattr(clock, "time", an_hour_a_step)
    trained.validate = ((0, 1 if stalls else 1 / n) for n in count(1)).__next__
    record = train_at_best_rate(trained, [0.01, 0.02], TrainingContext(tmp_path, ""), hours)
    assert (record["steps"], record["complete"]) == (steps, True)
    assert record["still_improving"] != stalls
    log = read_jsonl(tmp_path / f"rate-{record['learning_rate']}" / "log.jsonl")
    if steps > RECIPE.check_every:
        assert log[-1]["learning_rate"] == pytest.approx(record["learning_rate"] / (0.2 * steps))
