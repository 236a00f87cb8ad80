"""The pointer scores every span of a prompt as the answer, where answers are copied from the text.

It has little to learn, and so needs few rows: `matching.py` compares the text with the question,
and one hidden layer reads off where an answer starts, where it ends, and what it may hold.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .matching import TELLING_INPUTS, Prompts, input_size, matched, shifted
from .memory import at_positions
from .settings import EditorSettings

SPAN_TOKENS = 32  # in the longest span
OTHER_ANSWERS = 10  # such as yes and no
EXCLUDED = -1e4  # the logit of what cannot be the answer
WIDTH = 128
_INSIDE_A_WORD = -8.0  # added to the logit of a start or an end there
_HOLD_GAIN = 0.5
# The inputs' deviations. States are many and easily learned by heart, so they count for less.
_MATCH_SCALE = 0.3
_TELLING_SCALE = 0.6
_STATE_SCALE = 0.15


class Pointer(nn.Module):
    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, settings: EditorSettings) -> None:
        super().__init__()
        size = settings.code_size
        inputs = input_size(settings.taps)
        self.register_buffer("input_mean", torch.zeros(inputs))
        self.register_buffer("input_scale", torch.ones(inputs))
        self.read_matches = nn.Linear(inputs, WIDTH + 2)
        self.read_states = nn.Linear(3 * size, WIDTH + 2, bias=False)
        self.read_question = nn.Linear(2 * size, WIDTH + OTHER_ANSWERS)
        self.write = nn.Linear(WIDTH, 2, bias=False)
        self.hold = nn.Linear(WIDTH, 1, bias=False)  # summed over a span's tokens
        self.length_bias = nn.Parameter(torch.zeros(SPAN_TOKENS))
        nn.init.zeros_(self.write.weight)
        nn.init.zeros_(self.hold.weight)

    def forward(
        self, prompts: Prompts, last: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits of each start and length, [prompts, positions, 32], and of the other answers.

        `last` is each prompt's last position. `kept`, [prompts, 1, code size + width], is for
        dropout.
        """
        states = _STATE_SCALE * prompts.components
        states = states if kept is None else states * kept[..., :-WIDTH]
        asks = prompts.asks[..., None]
        pooled = (states * asks).sum(1) / (asks.sum(1) + 1)
        question = torch.cat([at_positions(states, last[:, None])[:, 0], 2 * pooled], -1)
        question, others = self.read_question(question).split([WIDTH, OTHER_ANSWERS], -1)

        read = self.read_matches((matched(prompts, last) - self.input_mean) * self.input_scale)
        read = read + self.read_states(torch.cat([shifted(states, by) for by in (-1, 0, 1)], -1))
        hidden, linear = read.split([WIDTH, 2], -1)
        hidden = F.gelu(hidden + question[:, None])
        hidden = hidden if kept is None else hidden * kept[..., -WIDTH:]

        continues = prompts.continues[..., None].float()
        is_inside = torch.cat([continues, shifted(continues, -1)], -1)
        edges = (linear + self.write(hidden)).float() + _INSIDE_A_WORD * is_inside
        is_edge = prompts.mask & ~prompts.is_blank
        starts, ends = edges.where(is_edge[..., None], EXCLUDED).unbind(-1)
        held = following(_HOLD_GAIN * self.hold(hidden)[..., 0].float()).cumsum(-1)
        spans = starts[..., None] + held + following(ends, EXCLUDED) + self.length_bias
        return spans, others.float()

    @torch.no_grad()
    def fit_normalisation(self, inputs: Tensor) -> None:
        """From what is `matched` of a sample of tokens: [tokens, inputs]."""
        deviation, mean = torch.std_mean(inputs, 0, correction=0)
        self.input_mean.copy_(mean)
        scales = torch.full_like(deviation, _MATCH_SCALE)
        scales[-TELLING_INPUTS:] = _TELLING_SCALE
        self.input_scale.copy_(scales / (deviation + 0.05))


def following(values: Tensor, beyond: float = 0) -> Tensor:
    """[prompts, positions] to [prompts, positions, 32]: the value at each, and at the next ones."""
    steps = torch.arange(SPAN_TOKENS, device=values.device)
    places = torch.arange(values.shape[1], device=values.device)[:, None] + steps
    return F.pad(values, (0, SPAN_TOKENS), value=beyond)[:, places]
