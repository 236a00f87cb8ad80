"""Stage C: the controller learns to predict the loss curves of rollouts."""

import hashlib

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.editor import Thought
from ..model.routers import Head, RandomRouter
from ..model.settings import MAX_BUDGET, SLOTS
from ..model.workspace import Workspace
from ..ranks import world
from .loop import Objective
from .recipe import Recipe
from .rollouts import join, roll_out
from .stream import Material, Shuffled, Step

# The best of 240 advantages is mostly noise unless they are pulled towards zero.
ADVANTAGE_RIDGE = 30


class ControllerObjective(Objective):
    """`material` must be withheld from stage B, or the gains would be those of memorised rows."""

    def __init__(
        self, model: PrismeForCausalLM, material: Material, recipe: Recipe, seed: int
    ) -> None:
        super().__init__()
        self.controller = model.editor.controller.requires_grad_()
        self.frozen = (model,)  # in a tuple, out of the reach of gradient exchange
        self.material, self.batch_size, self.seed = material, recipe.batch_size, seed
        self.has_pairs = model.editor.settings.editor == "sparse"
        tokens = sum(int(rows.answer_lengths.sum()) for rows in material.sources)
        self.order = Shuffled(np.arange(tokens), [seed, 4])

    def prepare(self) -> None:
        (model,) = self.frozen

        def router(head: Head, numbers: Tensor) -> RandomRouter:
            return RandomRouter(model.editor, head, numbers + (self.seed << 24))

        def observe(_: Workspace, thought: Thought) -> dict[str, Tensor]:
            pair = torch.stack([thought.source, thought.target], -1)
            return {"edit": thought.workspace.last_edit.float(), "pair": pair}

        routes = [(router, observe)]
        self.rollouts = join(
            [roll_out(model, rows, routes, "rollouts")[0] for rows in self.material.sources]
        )

    def draw(self, step: int) -> Step[tuple[Tensor, float]]:
        tokens, state = self.order.take(step * self.batch_size, self.batch_size), world()
        mine = tokens[state.process_index :: state.num_processes]
        part = torch.from_numpy(mine if len(mine) else tokens[:1]), len(mine) / len(tokens)
        return Step([part], len(tokens), len(tokens), hashlib.sha256(tokens.tobytes()).digest())

    def takes_muon(self, name: str, weight: Tensor) -> bool:
        return name.endswith(("read.weight", "mix.weight"))

    def forward(self, part: tuple[Tensor, float]) -> Tensor:
        tokens, share = part
        device = self.controller.step.device
        context, edits, pairs, losses = (
            self.rollouts[key][tokens].to(device) for key in ("context", "edit", "pair", "loss")
        )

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
        advantage = forecast.advantage.gather(2, pairs.view(-1, 2, 1)).sum(1) * self.has_pairs
        error = forecast.mean + advantage - gains
        squares = error.square() + (forecast.spread - error.detach().abs()).square()
        within = (ends <= MAX_BUDGET).repeat(len(tokens), 1)
        return share * (squares[within].mean() + ADVANTAGE_RIDGE * advantage.square().mean())
