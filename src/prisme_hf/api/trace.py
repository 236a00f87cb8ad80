"""`prisme trace`: what each generated token did with its budget."""

import html
import os
from dataclasses import asdict, dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from rich.console import Group
from rich.text import Text
from torch import Tensor

from ..data.prompting import Prompting
from ..data.rows import TokenRows
from ..errors import PrismeError
from ..inference.evidence import Evidence
from ..inference.loading import load_system
from ..inference.system import Dial, System
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.conversion import from_adapter
from ..model.marks import MarkedText
from ..model.memory import Memory
from ..model.routers import router_class
from ..model.settings import MAX_BUDGET
from ..model.thinking import SHUT_BELOW, Editor, with_open_gate
from ..model.workspace import Workspace
from ..report.rendering import Table, render
from ..terminal import printable
from ..training.teacher_forcing import encode_tokens, read_features
from .generate import Answer, answer

MAX_TOKENS = 128  # generated; a page holds them at nine budgets
DEFAULT_TOKENS = 32
_TOP = 3

Top = list[tuple[str, float]]  # the likeliest next tokens, and their probabilities


@dataclass(frozen=True)
class Action:
    source: int
    target: int
    gain: float  # the most loss that the controller expected the remaining budget to save
    look: list[float]  # each token's share of what the action changed in the marks
    top: Top


@dataclass(frozen=True)
class TracedToken:
    text: str
    top: Top  # before any action
    actions: list[Action]


@dataclass(frozen=True)
class Trace:
    """It displays itself in a notebook."""

    prompt: list[str]
    router: str
    budget: int
    by_budget: list[list[TracedToken]]
    answer: str
    evidence: Evidence | None  # at `budget`, unless that is 0

    @property
    def tokens(self) -> list[TracedToken]:
        return self.by_budget[self.budget]

    def html(self) -> str:
        return render("trace.html", trace=asdict(self), evidence=self.evidence)

    def _repr_html_(self) -> str:
        page = html.escape(self.html())
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{page}" width="100%" height="560"></iframe>'
        )

    def __rich__(self) -> Any:
        rows = []
        words = list(self.prompt)
        for token in self.tokens:
            rows.append([repr(token.text), "none", "", "", _shares(token.top)])
            for number, action in enumerate(token.actions, 1):
                strongest = sorted(range(len(words)), key=action.look.__getitem__, reverse=True)[:2]
                look = ", ".join(f"{words[at]!r}@{at} {action.look[at]:.0%}" for at in strongest)
                move = f"{number}: {action.source}>{action.target}"
                rows.append(["", move, f"{action.gain:.2f}", look, _shares(action.top)])
            words.append(token.text)
        columns = ["token", "action", "gain", "marked most", "then predicts"]
        note = "Gain is the loss that the controller expected further actions to save."
        table = Table(f"Router {self.router}, budget {self.budget}", columns, rows, note, 5)
        lead = [
            f"Answer: {printable(self.answer)}",
            *(self.evidence.lines() if self.evidence else ()),
        ]
        return Group(*map(Text, lead), table.__rich__())


def trace(
    model: Any,
    prompt: str,
    tokenizer: Any = None,
    *,
    budget: int | None = None,
    router: str | None = None,
    max_new_tokens: int | None = None,
) -> Trace:
    """What each token of an answer did with its budget. The result displays itself in a notebook.

    `model` is a folder or a Hub name; or a PRISME model in either form, with its `tokenizer`.
    """
    if max_new_tokens is not None and not 1 <= max_new_tokens <= MAX_TOKENS:
        raise PrismeError(f"a trace covers 1 to {MAX_TOKENS} new tokens, not {max_new_tokens}")
    if isinstance(model, str | os.PathLike):
        system = load_system(model)
    elif tokenizer is None:
        raise PrismeError("a model that is already loaded needs its tokenizer too")
    else:
        native = model if isinstance(model, PrismeForCausalLM) else from_adapter(model)
        system = System(native, tokenizer, Prompting.for_tokenizer(tokenizer))
    if not system.thinks:
        raise PrismeError(f"{model} has no PRISME editor to trace")
    chosen = system.dial(router, budget)
    length = max_new_tokens or min(DEFAULT_TOKENS, system.prompting.max_new_tokens)
    dials = [Dial(chosen.router, each) for each in range(MAX_BUDGET + 1)]
    answers = [
        answer(system, prompt, dial, length, evidence=dial == chosen and dial.budget > 0)
        for dial in dials
    ]
    words = [system.tokenizer.decode([token]) for token in answers[0].prompt_ids]
    by_budget = [_replay(system, *pair) for pair in zip(answers, dials, strict=True)]
    own = answers[chosen.budget]
    return Trace(words, *chosen, by_budget, own.text.strip(), own.evidence)


@torch.no_grad()
def _replay(system: System, generated: Answer, dial: Dial) -> list[TracedToken]:
    """Memory never depends on edits, so one pass over the finished text repeats every thought."""
    lm = system.backbone
    editor = system.model.editor
    head = partial(logits_of, lm)
    rows = TokenRows.from_pairs([(generated.prompt_ids, generated.ids)])
    batch = rows.batch(np.arange(1)).to(lm.device)
    features = read_features(lm, batch, editor.taps)
    whole = encode_tokens(lm, editor, batch, features)
    router = router_class(dial.router)(editor, head)

    def top(workspace: Workspace) -> Top:
        chances, tokens = head(editor.read_out(workspace))[0].float().softmax(-1).topk(_TOP)
        return [
            (system.tokenizer.decode([t]), round(float(c), 4))
            for t, c in zip(tokens.tolist(), chances, strict=True)
        ]

    tokens = []
    for column, token in enumerate(generated.ids, len(generated.prompt_ids) - 1):
        row, at = batch.rows.new_tensor([[0], [column]])
        memory = whole.map(itemgetter(np.s_[:, : column + 1]))
        start = editor.begin(memory, row, at, features[row, at, -1])
        start = before = with_open_gate(start) if system.only_classifies else start
        places = _places_of_work(editor, memory, start)
        actions = []
        budget = dial.budget if start.relevance > SHUT_BELOW else 0
        for result in editor.actions(memory, start, router, budget):
            gain = float(
                editor.controller.forecast(before).mean[0, : dial.budget - before.step].max()
            )
            look = _shares_of(result.work[0], places, column + 1)
            before = result.workspace
            actions.append(
                Action(int(result.source), int(result.target), round(gain, 4), look, top(before))
            )
        tokens.append(TracedToken(system.tokenizer.decode([token]), top(start), actions))
    return tokens


def _places_of_work(editor: Editor, memory: Memory, start: Workspace) -> Tensor:
    """The position in the text of each entry of an action's `work`."""
    text = editor.fixed_terms(memory, start)
    if isinstance(text, MarkedText):
        return (memory.length - 1 - text.distance[0]).clamp(min=0)
    return torch.arange(memory.length, device=start.sequence.device)


def _shares_of(work: Tensor, places: Tensor, length: int) -> list[float]:
    """For every token of the text, of which only some have marks."""
    shares = work.float() / work.sum().clamp(min=1e-9)
    return [
        round(share, 3) for share in shares.new_zeros(length).index_add(0, places, shares).tolist()
    ]


def _shares(top: Top) -> str:
    return ", ".join(f"{word!r} {chance:.0%}" for word, chance in top)
