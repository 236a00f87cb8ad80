"""The parts of the editor, each trained alone, and what is fitted outright after them."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from support import EDITOR, tiny_lm

from prisme_hf import PrismeForCausalLM, Router
from prisme_hf.data.rows import TokenRows
from prisme_hf.model.thinking import OPEN_ABOVE, SHUT_BELOW
from prisme_hf.training import components, sampled_softmax
from prisme_hf.training.editing import GlanceObjective
from prisme_hf.training.gating import fit_gate
from prisme_hf.training.label_trie import prepare_probe
from prisme_hf.training.loop import TrainingContext, train
from prisme_hf.training.marking import marks_recipe
from prisme_hf.training.marks_losses import TokenObjective, doubts_after, objective_for, worked_out
from prisme_hf.training.probe import labels_in, teach_labels
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows
from prisme_hf.training.teacher_forcing import encode_tokens
from prisme_hf.training.validation import Check, latest_good_check, validation_scores
from prisme_hf.training.weighing import weigh

CUE = 63


@pytest.fixture
def model():
    return PrismeForCausalLM.from_backbone(tiny_lm(), **EDITOR | {"code_size": 32})


@pytest.fixture
def store_of(model, tmp_path):
    return lambda pairs: StateStore(model.backbone, TokenRows.from_pairs(pairs), tmp_path, 1, 4)


def topics(count, seed):
    """Texts from one of three ranges of tokens, whose labels share their first token."""
    rng = random.Random(seed)
    kinds = [rng.randrange(3) for _ in range(count)]
    return [
        ([*rng.choices(range(10 * k + 1, 10 * k + 4), k=9), CUE], [50, 51 + k, 0]) for k in kinds
    ]


def exact_match(model, store, budget=1):
    def edited(batch):
        features = store[batch]
        memory = encode_tokens(model.backbone, model.editor, batch, features)
        hidden = features[batch.scored][:, -1].float()
        place = batch.scored.nonzero().unbind(1)
        return model.editor.think(memory, *place, hidden, Router(model.editor, None), budget)[0]

    return validation_scores(model.backbone, store.rows, edited)[0]


def test_a_token_is_in_doubt_if_what_follows_it_varies():
    doubts = doubts_after(TokenRows.from_pairs(topics(200, 0)), 64)
    assert doubts[CUE] < 0.1 and doubts[51] < 0.1 and doubts[7] > 1
    assert doubts[50] == pytest.approx(2 / 3 + 0.05, abs=0.03)


def test_only_tokens_that_cannot_always_be_copied_are_named():
    copied, sums, rare = [([1, 2], [2])] * 40, [([1, 3], [4]), ([4], [4])] * 20, [([1], [5])] * 3
    assert worked_out(TokenRows.from_pairs(copied + sums + rare), 8).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("period", [2, 3, 5])
def test_a_sample_of_many_rows_misses_no_kind_that_comes_in_turn(period, monkeypatch):
    monkeypatch.setattr(sampled_softmax, "_COUNTED_ROWS", 100)
    rows = TokenRows.from_pairs([([9], [n % period]) for n in range(100 * period - 1)])
    assert set(sampled_softmax.answer_tokens(rows)) == set(range(period))


def test_the_marks_learn_alone_and_are_then_trusted_over_an_untrained_glance(
    model, store_of, tmp_path
):
    examples, unseen = store_of(topics(200, 0)), store_of(topics(40, 1))
    before = {name: weight.clone() for name, weight in model.editor.named_parameters()}
    recipe = Recipe(steps=150, batch_size=8, learning_rate=0.02, warmup_steps=5)
    stream = Stream(TrainingRows(examples.rows), recipe, [1], 0)
    train(TokenObjective(model, stream, [examples]), recipe, TrainingContext(tmp_path, "marks"))
    changed = {n for n, w in model.editor.named_parameters() if not torch.equal(w, before[n])}
    assert {name.partition(".")[0] for name in changed} == {"marks"}
    assert exact_match(model, unseen, budget=0) < 0.5
    _, glance, marks, _ = weigh(model, unseen)
    assert marks > max(0, glance) and exact_match(model, unseen) > 0.9


def test_marks_that_learn_whole_labels_spell_them_out_with_no_other_help(model, store_of, tmp_path):
    examples, unseen = store_of(topics(200, 0)), store_of(topics(40, 1))
    prepare_probe(model, examples.rows.answers(), [])
    recipe = Recipe(steps=60, batch_size=8, learning_rate=0.02, warmup_steps=5)
    stream = Stream(TrainingRows(examples.rows), recipe, [1], 0)
    marks = objective_for(model)(model, stream, [examples], unseen)
    assert marks.validate()[0] < 0.6
    train(marks, recipe, TrainingContext(tmp_path, "marks"))
    model.editor.trust.data.copy_(torch.tensor([0, 0, 1, 0]))
    assert marks.scores(with_states=True, budget=1)[0] == exact_match(model, unseen) > 0.9


@torch.no_grad()
def test_every_token_of_a_label_has_the_marks_of_the_prompts_last(model, store_of):
    store = store_of(topics(3, 0))
    prepare_probe(model, store.rows.answers(), [])
    editor, batch = model.editor, store.rows.batch(np.arange(3))
    memory = encode_tokens(model.backbone, editor, batch, store[batch])
    start = editor.empty_workspace(memory, *batch.scored.nonzero().unbind(1), torch.zeros(9, 0))
    *_, last = editor.actions(memory, start, Router(editor, None), 2)
    first, *later = last.workspace.total.view(3, 3, -1).unbind(1)
    assert not torch.allclose(first[0], first[1], atol=1e-3)
    for total in later:
        torch.testing.assert_close(total, first)


def test_the_marks_keep_what_they_knew_of_earlier_labels(model):
    prepare_probe(model, [[5, 0], [7, 0]], [])
    known = model.editor.marks.classify.weight.data.normal_()
    prepare_probe(model, [[5, 0], [6, 0], [7, 0]], [[5, 0], [7, 0]])
    weight = model.editor.marks.classify.weight
    assert torch.equal(weight[[0, 2]], known) and not weight[1].any()


@pytest.mark.parametrize("most_tokens", [0, 20, 1000])
def test_kept_components_equal_fresh_ones_however_many_fit(
    model, store_of, monkeypatch, most_tokens
):
    monkeypatch.setattr(components, "_MOST_TOKENS", most_tokens)
    store = store_of([(list(range(1, n)), [9]) for n in (4, 9, 6, 12, 3)])
    reader = model.editor.reader
    kept = components.Components(reader, store)
    for rows in ([0, 3], [1, 2, 4], [2, 0], [4, 3, 1]):
        batch = store.rows.batch(np.array(rows))
        fresh = reader.principal_components(reader.standardised(store[batch]))
        torch.testing.assert_close(kept[batch][batch.mask], fresh[batch.mask], atol=0.01, rtol=0.01)
    assert kept.is_known.sum() == {0: 0, 20: 3, 1000: 5}[most_tokens]


def second_turns(count, seed, closing):
    """Each after a whole turn on another topic. Some templates close a request as an answer."""
    pairs = zip(topics(count, seed), topics(count, seed + 9), strict=True)
    return [
        ([*before[:-1], *said, *prompt[:-1], *closing, CUE], answer)
        for (prompt, answer), (before, said) in pairs
    ]


@pytest.mark.parametrize(
    ("rows", "turn"),
    [
        (topics, [-1, 0]),
        (partial(second_turns, closing=[]), [0, 0]),
        (partial(second_turns, closing=[0]), [0, 1]),
    ],
)
def test_the_probe_alone_spells_out_the_last_turns_label(model, store_of, rows, turn):
    examples, unseen = store_of(rows(120, 0)), store_of(rows(30, 1))
    stream = Stream(TrainingRows(examples.rows), Recipe(), [1], 0)
    TokenObjective(model, stream, [examples])  # which fixes the reader
    model.editor.expect_labels(len(labels_in(examples.rows)))
    teach_labels(model.editor, examples, unseen)
    assert model.editor.probe.turn.tolist() == turn
    model.editor.trust.data.copy_(torch.tensor([0, 0, 0, 1]))
    assert exact_match(model, unseen) > 0.9


@torch.no_grad()
@pytest.mark.parametrize("is_alike", [False, True])
def test_the_gate_shuts_on_other_text_unless_that_would_shut_out_the_task(
    model, store_of, is_alike
):
    def other(seed):
        rng = np.random.default_rng(seed)
        return (
            topics(60, seed)
            if is_alike
            else [([], row) for row in rng.integers(30, 48, (60, 12)).tolist()]
        )

    def relevance(store):
        batch = store.rows.batch(np.arange(len(store.rows)))
        memory = encode_tokens(model.backbone, model.editor, batch, store[batch])
        return model.editor.relevance_of(memory, *batch.scored.nonzero().unbind(1))

    unseen = store_of(topics(60, 1))
    fit_gate(model, store_of(topics(200, 0)), unseen, [store_of(other(2))])
    assert relevance(unseen).min() > OPEN_ABOVE - 1e-3
    shut = (relevance(store_of(other(3))) <= SHUT_BELOW).float().mean()
    assert shut < 0.05 if is_alike else shut > 0.9


@pytest.mark.parametrize("kind", [GlanceObjective, TokenObjective])
@pytest.mark.parametrize(
    ("scores", "training_loss", "ends"),
    [
        ([(0.5, 0.7)] * 8, 0.68, False),  # the plateau before hops
        ([(0.5, 0.7)] * 8, 0.1, True),
        ([(0.5, 0.7), (0.6, 0.7), (0.7, 0.7)], 0.1, False),
        ([(0.5, 0.7), (0.5, 0.6), (0.5, 0.5)], 0.1, False),
    ],
)
def test_a_plateau_ends_a_part_only_once_it_has_its_rows_by_heart(
    model, store_of, kind, scores, training_loss, ends
):
    examples = store_of(topics(20, 0))
    stream = Stream(TrainingRows(examples.rows), Recipe(least_gain=0.01), [1], 0)
    objective = kind(model, stream, [examples], examples)
    assert objective.training_loss() == pytest.approx(objective.validate()[1])
    objective.training_loss = lambda: training_loss
    checks = [
        Check(step=100 * n, exact_match=score, loss=loss, core_seconds=0)
        for n, (score, loss) in enumerate(scores, 1)
    ]
    assert objective.is_finished(checks) == ends and not objective.has_converged(checks, 2)


@pytest.mark.parametrize("is_learnable", [True, False])
def test_the_marks_go_on_while_whole_answers_are_wrong(model, store_of, tmp_path, is_learnable):
    """A check samples one token of each answer, and here is taken to have found all right."""
    examples = store_of(topics(40, 0))
    recipe = Recipe(steps=150, batch_size=8, learning_rate=0.01, warmup_steps=0, least_gain=0.01)
    checked = topics(30, 1)
    if not is_learnable:
        checked[0] = (checked[0][0], [*checked[0][1][:-1], 51])  # its last token alone is wrong
    stream = Stream(TrainingRows(examples.rows), recipe, [1], 0)
    marks = TokenObjective(model, stream, [examples], store_of(checked))
    train(marks, recipe, TrainingContext(tmp_path, "marks"))
    checks = [Check(step=150, exact_match=1, loss=0.001, core_seconds=0)]
    assert marks.is_finished(checks) == marks.has_converged(checks, 2) == is_learnable


@pytest.mark.parametrize(("short_answer", "gives_up"), [(7, False), (8, True)])
def test_the_marks_do_not_give_up_over_long_rows_that_they_are_yet_to_meet(
    model, store_of, tmp_path, short_answer, gives_up
):
    def rows(answer):
        long = [([n] * 9, [9]) for n in range(10, 60)]
        return long + [([n, 3], [answer]) for n in range(20, 40)]

    examples = store_of(rows(7))
    recipe = Recipe(steps=300, batch_size=8, learning_rate=0.01, warmup_steps=0, short_first=1)
    stream = Stream(TrainingRows(examples.rows), recipe, [1], 0)
    marks = TokenObjective(model, stream, [examples], store_of(rows(short_answer)))
    train(marks, recipe, TrainingContext(tmp_path, "marks"), pause_at=60)
    exact_match, loss = marks.validate()
    assert marks.is_far_behind(loss)
    check = Check(step=200, exact_match=exact_match, loss=loss, core_seconds=0)
    assert marks.is_finished([check]) == gives_up


def checks_of(*scores):
    return [
        Check(step=50 * n, exact_match=score, loss=0.3, core_seconds=0)
        for n, score in enumerate(scores, 1)
    ]


@pytest.mark.parametrize(
    ("scores", "ends"), [((0.1,), True), ((0.3,), False), ((0.3, 0.32), True), ((0.3, 0.4), False)]
)
def test_a_glance_far_behind_the_marks_ends_unless_it_is_catching_up(model, store_of, scores, ends):
    examples = store_of(topics(20, 0))
    glance = GlanceObjective(
        model, Stream(TrainingRows(examples.rows), Recipe(), [1], 0), [examples]
    )
    glance.to_beat = 0.7
    assert glance.is_finished(checks_of(*scores)) == ends


def test_few_rows_keep_a_later_check_that_many_would_tell_from_the_best():
    check = partial(Check, loss=1.0, core_seconds=0)
    checks = [check(step=n, exact_match=score) for n, score in enumerate([0.5, 0.8, 0.75, 0.6])]
    assert [latest_good_check(checks, rows)["step"] for rows in (20, 2000)] == [2, 1]


@pytest.mark.parametrize(
    ("steps", "check_every", "rows", "expected"),
    [(600, 50, 1800, 1200), (900, 75, 9600, 3600), (8, 25, 9600, 32), (600, 0, 9600, 600)],
)
@pytest.mark.parametrize("buries", [False, True])
def test_the_marks_get_more_steps_only_where_validation_can_stop_them(
    steps, check_every, rows, expected, buries
):
    recipe = Recipe(steps=steps, batch_size=32, check_every=check_every, buries=buries)
    assert marks_recipe(recipe, rows).steps == expected
