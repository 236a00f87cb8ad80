"""Stage C: the controller learns to predict the loss curves of rollouts."""

import hashlib

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.controller import SIGNALS
from ..model.routers import Head, RandomRouter, Router
from ..model.settings import MAX_BUDGET, SLOTS
from ..model.thinking import ActionResult
from ..model.workspace import Workspace
from ..ranks import world
from .editing import dropout
from .loop import Objective
from .recipe import Recipe
from .rollouts import join, roll_out
from .sampled_softmax import HeadSampler
from .states import StateStore
from .stream import Shuffled, Step, TrainingRows

# The best of 240 advantages is mostly noise unless they are pulled towards zero.
ADVANTAGE_RIDGE = 30
_LARGEST_GAIN = 1  # nats; any such gain is worth acting for, and its size would only add noise
_DROPOUT = 0.3


class ControllerObjective(Objective):
    """`data` must be withheld from stage B, or the gains would be those of memorised rows.

    Given the stored `states` of its examples, the backbone does not read those again.
    """

    def __init__(
        self,
        model: PrismeForCausalLM,
        data: TrainingRows,
        recipe: Recipe,
        seed: int,
        states: StateStore | None = None,
        sampler: HeadSampler | None = None,
    ) -> None:
        super().__init__()
        self.controller = model.editor.controller.requires_grad_()
        self.frozen = (model,)  # in a tuple, so that it is no submodule to synchronise
        self.sources = [states or data.examples, *data.sources[1:]]
        self.sampler = sampler
        self.batch_size = recipe.batch_size
        self.seed = seed
        self.has_pairs = model.editor.settings.editor == "sparse"
        tokens = sum(int(rows.answer_lengths.sum()) for rows in data.sources)
        self.order = Shuffled(np.arange(tokens), [seed, 4])

    def prepare(self) -> None:
        (model,) = self.frozen

        def router(head: Head, numbers: Tensor) -> RandomRouter:
            return RandomRouter(model.editor, head, numbers + (self.seed << 24))

        def observe(_router: Router, _: Workspace, result: ActionResult) -> dict[str, Tensor]:
            pair = torch.stack([result.source, result.target], -1)
            read = self.controller.width + SIGNALS  # and not the code
            return {"edit": result.workspace.last_edit[:, :read].float(), "pair": pair}

        routes = [(router, observe)]
        self.rollouts = join(
            [roll_out(model, rows, routes, "rollouts", self.sampler)[0] for rows in self.sources]
        )

    def draw(self, step: int) -> Step[tuple[Tensor, float, int]]:
        tokens = self.order.take(step * self.batch_size, self.batch_size)
        state = world()
        mine = tokens[state.process_index :: state.num_processes]
        part = torch.from_numpy(mine if len(mine) else tokens[:1]), len(mine) / len(tokens), step
        return Step([part], len(tokens), len(tokens), hashlib.sha256(tokens.tobytes()).digest())

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        return name.endswith(("read.weight", "mix.weight"))

    def forward(self, part: tuple[Tensor, float, int]) -> Tensor:
        tokens, share, number = part
        device = self.controller.step.device
        context, edits, pairs, losses = (
            self.rollouts[key][tokens.cpu()].to(device)
            for key in ("context", "edit", "pair", "loss")
        )

        # Rescaled so that lengths stay as they are. The signals are never dropped.
        width = self.controller.width
        seeds = tokens.to(device) + (number << 20)
        kept = dropout(seeds, context.shape[1] + width, _DROPOUT) * (1 - _DROPOUT) ** 0.5
        context = context * kept[:, 0, width:]
        edits[..., :width] *= kept[..., :width]

        def earlier(by_action: Tensor) -> Tensor:
            """What each of the 8 decisions inherits from the action before it, flattened."""
            return torch.cat([torch.zeros_like(by_action[:, :1]), by_action[:, :-1]], 1).flatten(
                0, 1
            )

        steps = torch.arange(MAX_BUDGET, device=device)
        writes = F.one_hot(pairs[..., 1], SLOTS)[..., None] * edits[:, :, None] * self.has_pairs
        forecast = self.controller(
            steps.repeat(len(tokens)),
            context.float().repeat_interleave(MAX_BUDGET, 0),
            earlier(writes.cumsum(1)),
            earlier(edits.cumsum(1)),
            earlier(edits),
        )
        ends = steps[:, None] + steps + 1  # [step, horizon]
        gains = (losses[:, :-1, None] - losses[:, ends.clamp(max=MAX_BUDGET)]).flatten(0, 1)
        gains = gains.clamp(-_LARGEST_GAIN, _LARGEST_GAIN)
        advantage = forecast.advantage.gather(2, pairs.view(-1, 2, 1)).sum(1) * self.has_pairs
        error = forecast.mean + advantage - gains
        squares = error.square() + (forecast.spread - error.detach().abs()).square()
        within = (ends <= MAX_BUDGET).repeat(len(tokens), 1)
        return share * (squares[within].mean() + ADVANTAGE_RIDGE * advantage.square().mean())
