"""Free greedy generation and answer loss, at many settings of the dial from one prefill."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel

from ..data.examples import Example
from ..data.prompting import require_fit
from ..data.rows import Indices, TokenRows
from ..model.backbone import context_length
from ..ranks import map_shared, share_size
from ..terminal import progress
from .forcing import score_tokens, tokens_at_once
from .metric import is_match
from .system import Dial, System, greedy

BATCH_TOKENS = 16_384  # prompts and the longest allowed answers


@dataclass(frozen=True)
class Prediction:
    id: str
    text: str | None  # as generated; None for plain text, which has only a loss
    prediction: str | None  # the final answer found in it
    answer: str | None
    loss: float | None  # the reference answer's, per token, the stop token included
    tokens: int = 0  # generated before the stop token
    actions: int = 0  # spent on those
    stop_actions: int | None = None  # spent on the stop token; None if none came
    cut_short: bool = False

    @property
    def correct(self) -> bool:
        return is_match(self.prediction, self.answer)


@torch.no_grad()
def predict(
    system: System, examples: Sequence[Example], dials: Sequence[Dial], label: str = "scoring"
) -> dict[Dial, list[Prediction]]:
    """Every example once, in order, at every dial."""
    rows = system.prompting.encode(system.tokenizer, examples)
    require_fit(examples, rows.lengths.tolist(), context_length(system.backbone))
    longest = rows.prompt_lengths + rows.answer_lengths.clip(min=system.prompting.max_new_tokens)
    size = tokens_at_once(system.backbone)
    groups = replace(rows, lengths=longest).by_length(BATCH_TOKENS)
    groups = [group[at : at + size] for group in groups for at in range(0, len(group), size)]

    def run(group: Indices) -> list[list[Prediction]]:
        prompts, by_dial = _Prompts(system, rows[group]), []
        for dial in dials:
            by_dial.append(prompts.answer([examples[number] for number in group], dial))
            advance("")
        return by_dial

    bar = progress(label, share_size(len(groups)) * len(dials))
    with greedy(system.model, system.prompting.stop_token_ids), bar as advance:
        results = map_shared(run, groups)
    order = [number for group in groups for number in group]
    predictions = {}
    for dial, by_group in zip(dials, zip(*results, strict=True), strict=True):
        numbered = dict(zip(order, (p for group in by_group for p in group), strict=True))
        predictions[dial] = [numbered[number] for number in range(len(examples))]
    return predictions


def prefill(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Cache | None:
    """A cache of all but the last token. It serves every dial: memory never depends on edits."""
    if ids.shape[1] == 1:
        return None
    # Any budget above 0 has the tokens noted now, once, and not again in each copy of the cache.
    thinking = (
        {"budget": 1, "router": "fixed", "logits_to_keep": 1}
        if hasattr(model, "prisme_parts")
        else {}
    )
    inputs = {"attention_mask": mask[:, :-1], "position_ids": _positions(mask)[:, :-1]}
    return model.base_model(input_ids=ids[:, :-1], use_cache=True, **inputs, **thinking).cache


@contextmanager
def counting_actions(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yields a list that gets each generated token's actions, [batch]."""
    counts: list[Tensor] = []

    def note(_module: Any, _inputs: Any, output: Any) -> None:
        taken = getattr(output, "actions_taken", None)
        counts.append(
            torch.zeros(len(output.logits), dtype=torch.long) if taken is None else taken[:, -1]
        )

    with model.register_forward_hook(note):
        yield counts


class _Prompts:
    """One left-padded batch, read once."""

    def __init__(self, system: System, rows: TokenRows) -> None:
        self.system, self.model = system, system.model
        whole = [torch.tensor(rows.row(number), dtype=torch.long) for number in range(len(rows))]
        halves = list(zip(whole, rows.prompt_lengths.tolist(), strict=True))
        self.ids, self.mask = self._padded((row[:cut] for row, cut in halves), "left")
        self.targets, self.target_mask = self._padded((row[cut:] for row, cut in halves), "right")
        self.cache = prefill(self.model, self.ids, self.mask)

    def answer(self, examples: Sequence[Example], dial: Dial) -> list[Prediction]:
        losses = self._losses(dial)
        predictions = [
            Prediction(e.id, None, None, None, x) for e, x in zip(examples, losses, strict=True)
        ]
        if not any(example.prompt for example in examples):
            return predictions
        tokens, actions = self._generate(dial)
        prompting = self.system.prompting
        for row, example in enumerate(examples):
            if not example.prompt:
                continue
            stops = (n for n, token in enumerate(tokens[row]) if token in prompting.stop_token_ids)
            count = next(stops, len(tokens[row]))
            text, stopped = (
                self.system.tokenizer.decode(tokens[row][:count]),
                count < len(tokens[row]),
            )
            predictions[row] = replace(
                predictions[row],
                text=text,
                prediction=prompting.final_answer(text),
                answer=prompting.reference(example.answer),
                tokens=count,
                actions=sum(actions[row][:count]),
                stop_actions=actions[row][count] if stopped else None,
                cut_short=not stopped,
            )
        return predictions

    def _generate(self, dial: Dial) -> tuple[list[list[int]], list[list[int]]]:
        length, wanted = self.ids.shape[1], self.system.prompting.max_new_tokens
        room = (context_length(self.system.backbone) or length + wanted) - length
        with counting_actions(self.model) as counts:
            output = self.model.generate(
                input_ids=self.ids,
                attention_mask=self.mask,
                cache=copy.deepcopy(self.cache),
                max_new_tokens=min(wanted, room),
                **dial.keywords(),
            )
        return output[:, length:].tolist(), torch.stack(counts, 1).tolist()

    def _losses(self, dial: Dial) -> list[float]:
        mask = torch.cat([self.mask, self.target_mask[:, 1:]], 1)
        hidden = self.model.base_model(
            input_ids=torch.cat([self.ids[:, -1:], self.targets[:, :-1]], 1),
            attention_mask=mask,
            position_ids=_positions(mask)[:, -self.targets.shape[1] :],
            cache=copy.deepcopy(self.cache),
            **dial.keywords(),
        ).last_hidden_state
        real = self.target_mask.bool()
        losses, _ = score_tokens(self.system.backbone, hidden[real], self.targets[real])
        return [float(row.mean()) for row in losses.cpu().split(real.sum(1).tolist())]

    def _padded(self, rows: Iterable[Tensor], side: str) -> tuple[Tensor, Tensor]:
        padded = pad_sequence(list(rows), True, -1, side).to(self.model.device)
        return padded.clamp(min=0), (padded >= 0).long()


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)
