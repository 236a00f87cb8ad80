"""The first half of the editor: from the backbone's features to a memory of the text."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .features import Features
from .ladder import REACH, Ladder, Rungs
from .memory import PADDING, Memory, has_gaps, in_order
from .settings import EditorSettings
from .workspace import norm, unit

FEATURE_WEIGHT = 0.5  # beside the token's own vector
_LARGEST_DEVIATION = 8  # a text's first token has channels that are hundreds of deviations out
# Of the mean variance. It keeps directions that a sample happens to lack from being blown up.
_VARIANCE_FLOOR = 0.4


@dataclass(frozen=True)
class LadderMemory(Rungs, Memory):
    """A note is a value for each head, and then the token's code."""

    contexts: Tensor  # c: [..., w]


class Reader(nn.Module):
    token_mean: Tensor
    feature_mean: Tensor
    feature_scale: Tensor
    coder: Tensor  # A

    def __init__(self, settings: EditorSettings, hidden_size: int) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.register_buffer("token_mean", torch.zeros(hidden_size))
        self.register_buffer("feature_mean", torch.zeros(settings.taps, hidden_size))
        self.register_buffer("feature_scale", torch.ones(settings.taps, hidden_size))
        self.register_buffer("coder", torch.zeros(settings.code_size, hidden_size))
        self.read_token = nn.Linear(hidden_size, width, bias=False)  # T
        self.read_features = nn.Linear(settings.taps * hidden_size, width, bias=False)  # P
        self.ladder = Ladder(settings)
        self.key_and_value = nn.Linear(width, 2 * settings.heads * settings.head_size, bias=False)

    @torch.no_grad()
    def centre(self, head_rows: Tensor, ids: Tensor, features: Features) -> None:
        """Standardise each channel, and turn A so that the data's tokens get the most unlike codes.

        A pretrained model's digits are nearly parallel, and a random projection would blur them.
        """
        variance, mean = torch.var_mean(norm(features.float()), 0, correction=0)
        floor = 0.01 * variance.mean(-1, keepdim=True) + 1e-4
        self.feature_mean.copy_(mean)
        self.feature_scale.copy_((variance + floor).rsqrt())
        tokens = head_rows[ids.unique()].float()
        if len(tokens) < 2:
            return
        self.token_mean.copy_(tokens.mean(0))
        tokens = norm(tokens - tokens.mean(0)).cpu()  # not every device has eigh
        variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
        floor = _VARIANCE_FLOOR * variances[-len(tokens) :].mean()
        coder = self.coder.float().cpu() @ (directions * (variances + floor).rsqrt()) @ directions.T
        self.coder.copy_(coder / (tokens @ coder.T).square().mean().sqrt())

    def codes_of(self, memory: Memory) -> Tensor:
        return memory.notes[..., -self.settings.code_size :].detach()

    def forward(
        self,
        tokens: Tensor,
        features: Features,
        positions: Tensor,
        earlier: LadderMemory | None,
        kept: Tensor | None,
    ) -> LadderMemory:
        """The memory of these tokens alone, whatever padding lies among and before them."""
        inputs, codes = self.embed(tokens, features, kept)
        # What a backbone leaves at padding need not even be finite.
        inputs = inputs.where(positions[..., None] != PADDING, 0)
        if not has_gaps(torch.cat([earlier.positions, positions], 1) if earlier else positions):
            return self._in_chunks(inputs, codes, positions, earlier)
        # Close the gaps: the earlier padding goes to the front, and the new padding to the end.
        if earlier:
            to_front = (earlier.positions != PADDING).argsort(dim=1, stable=True)
            earlier = earlier.map(lambda part: in_order(part, to_front[:, -REACH:]))
        order = (positions == PADDING).argsort(dim=1, stable=True)
        inputs, codes, positions = (in_order(part, order) for part in (inputs, codes, positions))
        new = self._in_chunks(inputs, codes, positions, earlier)
        return new.map(lambda part: in_order(part, order.argsort(1)))

    def embed(
        self, tokens: Tensor, features: Features, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each token's input to the ladder, and its code."""
        # Under autocast, the widest tensors of all stay in 16 bits throughout.
        device = features.device.type
        is_mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_mixed else self.coder.dtype
        tokens = norm(tokens.to(dtype) - self.token_mean.to(dtype))
        scale = self.feature_scale if kept is None else self.feature_scale * kept
        shift = -self.feature_mean * scale
        features = torch.addcmul(shift.to(dtype), norm(features.to(dtype)), scale.to(dtype))
        features = features.clamp_(-_LARGEST_DEVIATION, _LARGEST_DEVIATION).flatten(2)
        inputs = self.read_token(tokens) + FEATURE_WEIGHT * self.read_features(features)
        return inputs, unit(nn.functional.linear(tokens, self.coder))

    def climb(
        self, inputs: Tensor, codes: Tensor, positions: Tensor, earlier: LadderMemory | None
    ) -> LadderMemory:
        """The memory of tokens that follow the `earlier` ones without a gap."""
        every_code = torch.cat([self.codes_of(earlier), codes], 1) if earlier else codes
        before = earlier or self.ladder.no_rungs(inputs)
        contexts, rungs = self.ladder(inputs, every_code, positions, before)
        keys, values = self.key_and_value(norm(contexts)).chunk(2, -1)
        keys = norm(torch.unflatten(keys, -1, (self.settings.heads, -1))).flatten(2)
        notes = torch.cat([values, codes], -1)
        return LadderMemory(positions, keys, notes, **vars(rungs), contexts=contexts)

    def _in_chunks(
        self, inputs: Tensor, codes: Tensor, positions: Tensor, earlier: LadderMemory | None
    ) -> LadderMemory:
        """The ladder compares every pair of the columns that it is given."""
        earlier = earlier and earlier.map(lambda part: part[:, -REACH:])
        chunks = []
        for start in range(0, positions.shape[1], REACH):
            at = slice(start, start + REACH)
            earlier = self.climb(inputs[:, at], codes[:, at], positions[:, at], earlier)
            chunks.append(earlier)
        return chunks[0].followed_by(*chunks[1:]) if len(chunks) > 1 else chunks[0]
