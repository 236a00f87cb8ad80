"""The editor's fixed view of the backbone: what it reads of a token, and how it writes logits.

Nothing here is trained. It is set once, from a sample of the data.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .features import Features
from .layers import norm, unit
from .memory import PADDING, Memory
from .settings import EditorSettings
from .spelling import PIECES, TABLE_ROWS, words_of

NEIGHBOURS = PIECES  # tokens that are mixed first, so that a word's pieces become one thing
_MOST_ANSWER_TOKENS = 256
LARGEST_DEVIATION = 8  # a text's first token has channels that are hundreds of deviations out
# Of the mean variance. It keeps directions that a sample happens to lack from being blown up.
_VARIANCE_FLOOR = 0.3
_SAMPLED_HEAD_ROWS = 16_384
_WORTH_SHARING = 256  # tokens in one call


@dataclass(frozen=True)
class TextMemory(Memory):
    ids: Tensor
    words: Tensor  # equal for mentions of one word, and never 0
    pieces: Tensor  # how many tokens of its word end here
    codes: Tensor  # [..., 2 * code size]: the token's own, and that of all its spellings


class NewTokens(NamedTuple):
    """What the trained parts are handed of the tokens that join a text."""

    memory: TextMemory
    vectors: Tensor  # their rows of the LM head, centred and normed: [batch, new, d]
    places: Tensor  # of each one and those before it, among the tail and these: [batch, new, 4]
    is_there: Tensor  # the same; False before the start of a text

    def real(self, vectors: Tensor) -> Tensor:
        """Zeros at padding, where what a backbone leaves need not even be finite."""
        return vectors.where(self.is_there[..., :1], 0)

    def neighbourhoods(self, tail: Tensor | None, new: Tensor) -> Tensor:
        """[batch, new, x] to [batch, new, 4 x]: each token's vector and the three before it."""
        every = new if tail is None else torch.cat([tail.to(new.dtype), new], 1)
        return (F.embedding(self.places, every.flatten(0, 1)) * self.is_there[..., None]).flatten(2)


def tail_of(memory: Memory) -> Tensor:
    """The columns that new tokens have as neighbours, whatever padding lies among them."""
    return (memory.positions != PADDING).argsort(dim=1, stable=True)[:, 1 - NEIGHBOURS :]


class Reader(nn.Module):
    token_mean: Tensor
    feature_mean: Tensor
    feature_scale: Tensor
    coder: Tensor  # A
    digester: Tensor  # the features' principal axes, whitened
    head_scale: Tensor  # one over the size of an entry of the LM head
    answer_ids: Tensor  # the commonest answer tokens; -1 in places that are free
    dual: Tensor  # D: adding a row to h raises one answer token's logit by 1, and few others
    spellings: Tensor

    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__()
        d = head_weight.shape[1]
        size = settings.code_size
        answers = min(_MOST_ANSWER_TOKENS, d // 2)
        self.register_buffer("token_mean", torch.zeros(d))
        self.register_buffer("feature_mean", torch.zeros(settings.taps, d))
        self.register_buffer("feature_scale", torch.ones(settings.taps, d))
        self.register_buffer("coder", torch.zeros(size, d))
        self.register_buffer("digester", torch.zeros(size, settings.taps * d))
        self.register_buffer("head_scale", torch.ones(()))
        self.register_buffer("answer_ids", torch.full((answers,), -1, dtype=torch.int32))
        self.register_buffer("dual", torch.zeros(answers, d))
        table = torch.zeros(TABLE_ROWS, settings.spelt_tokens, dtype=torch.int32)
        self.register_buffer("spellings", table)

    def forward(
        self,
        head_rows: Tensor,
        ids: Tensor,
        positions: Tensor,
        tail: TextMemory | None = None,
    ) -> NewTokens:
        """`tail` is the end of the text so far."""
        every_id = ids if tail is None else torch.cat([tail.ids, ids], 1)
        every_position = positions if tail is None else torch.cat([tail.positions, positions], 1)
        real = every_position != PADDING
        back = torch.arange(NEIGHBOURS, device=ids.device)
        ranks = (real.cumsum(1)[:, -ids.shape[1] :, None] - 1 - back).clamp(min=0)
        columns = (~real).argsort(dim=1, stable=True).gather(1, ranks.flatten(1)).view_as(ranks)
        is_there = back <= positions[..., None]
        places = columns + real.shape[1] * torch.arange(len(ids), device=ids.device)[:, None, None]

        words, pieces, spellings = words_of(self.spellings, every_id.flatten()[places], is_there)
        spellings = spellings.flatten(0, 1)
        if ids.is_cpu and len(spellings) >= _WORTH_SHARING:  # encode each distinct spelling once
            distinct, inverse = (words * len(head_rows) + ids).flatten().unique(return_inverse=True)
            shared = spellings.new_empty(len(distinct), 4).index_copy(0, inverse, spellings)
            encoded = [part[inverse] for part in self._encode(head_rows, shared)]
        else:
            encoded = self._encode(head_rows, spellings)
        vectors, codes = (part.view(*ids.shape, -1) for part in encoded)
        return NewTokens(
            TextMemory(positions, ids, words, pieces, codes), vectors, places, is_there
        )

    def _encode(self, head_rows: Tensor, spellings: Tensor) -> list[Tensor]:
        """Each token's vector, [tokens, d], and its two codes, [tokens, 2 * code size]."""
        at = spellings.clamp(max=len(head_rows) - 1).to(head_rows.device)
        rows = torch.stack(
            [F.embedding(at[:, 0], head_rows), F.embedding(at, head_rows).mean(1)], 1
        )
        rows = rows.to(spellings.device, self._dtype(spellings))
        vectors = norm(rows - self.token_mean.to(rows.dtype))
        return [vectors[:, 0], unit(F.linear(vectors, self.coder).to(self.coder.dtype)).flatten(1)]

    def standardised(self, features: Features) -> Tensor:
        """[..., taps, d] to [..., taps * d]."""
        dtype = self._dtype(features)
        scale = self.feature_scale.to(dtype)
        shift = (-self.feature_mean * self.feature_scale).to(dtype)
        features = torch.addcmul(shift, norm(features.to(dtype)), scale)
        return features.clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION).flatten(-2)

    def digest(self, standardised: Tensor) -> Tensor:
        """All that the marks get of the features: [..., code size]."""
        return F.linear(standardised, self.digester)

    def written(self, logits: Tensor, code: Tensor) -> Tensor:
        """The change to h that adds `logits` to the answer tokens', and raises a code's token."""
        return F.linear(logits, self.dual.T) + self.copied(code)

    def copied(self, code: Tensor) -> Tensor:
        return F.linear(code, self.coder.T) * (self.head_scale / code.shape[-1] ** 0.5)

    def _dtype(self, like: Tensor) -> torch.dtype:
        """Under autocast, the widest tensors of all stay in 16 bits throughout."""
        device = like.device.type
        is_mixed = torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_mixed else self.coder.dtype

    # Setting it. The algebra is done on the CPU, since not every device has it.

    @torch.no_grad()
    def start(self, head_weight: Tensor) -> None:
        """Until `fit_normalisation` has seen data, the whole vocabulary stands in for it."""
        rows = _sample(head_weight)
        self.token_mean.copy_(rows.mean(0))
        self.head_scale.copy_((rows - rows.mean(0)).square().mean().clamp(min=1e-12).rsqrt())
        for matrix in (self.coder, self.digester):
            nn.init.orthogonal_(matrix, gain=max(1, len(matrix) / matrix.shape[1]) ** 0.5)

    @torch.no_grad()
    def fit_normalisation(self, head_rows: Tensor, ids: Tensor, features: Features) -> None:
        variance, mean = torch.var_mean(norm(features.float()), 0, correction=0)
        floor = 0.01 * variance.mean(-1, keepdim=True) + 1e-4
        self.feature_mean.copy_(mean)
        self.feature_scale.copy_((variance + floor).rsqrt())
        self._find_axes(self.standardised(features).float().cpu())
        tokens = head_rows[ids.unique()].float().cpu()
        if len(tokens) > 1:
            self._spread_codes(tokens)

    @torch.no_grad()
    def add_answers(self, head_rows: Tensor, ids: Tensor) -> None:
        """Give the commonest of `ids` the free rows of D. Tokens that have a row keep it.

        Tokens such as `upper` and `lower` have nearly parallel rows in the head, through which
        their difference is learned slowly. Of all the changes to h that raise one of them alone, D
        holds the one that moves the rest of the vocabulary least.
        """
        known = [token for token in self.answer_ids.tolist() if token >= 0]
        distinct, counts = ids.cpu().unique(return_counts=True)
        commonest = distinct[counts.argsort(descending=True, stable=True)].tolist()
        chosen = list(dict.fromkeys(known + commonest))[: len(self.answer_ids)]
        if chosen == known:
            return
        others = _sample(head_rows)
        answers = head_rows[chosen].float().cpu() - others.mean(0)
        spread = _ridged(others.T.cov(), 1e-3)
        across = torch.linalg.solve(spread, answers.T).T
        self.dual[: len(chosen)] = torch.linalg.solve(_ridged(across @ answers.T, 0.01), across).to(
            self.dual
        )
        self.answer_ids[: len(chosen)] = torch.tensor(chosen).to(self.answer_ids)

    def _find_axes(self, features: Tensor) -> None:
        """By subspace iteration, which leaves random axes where the sample is too small."""
        axes = self.digester.float().cpu().T[:, : features.shape[1]]
        for _ in range(4):
            axes = torch.linalg.qr(features.T @ (features @ axes) / len(features) + 0.01 * axes).Q
        projected = features @ axes
        variances, turn = torch.linalg.eigh(projected.T @ projected / len(features))
        scale = (variances + _VARIANCE_FLOOR * variances.mean() + 0.1).rsqrt()
        self.digester[: len(scale)] = (axes @ turn * scale).T.to(self.digester)

    def _spread_codes(self, tokens: Tensor) -> None:
        """Turn A so that the data's tokens get the most unlike codes.

        A pretrained model's digits are nearly parallel, and a random projection would blur them.
        """
        self.token_mean.copy_(tokens.mean(0))
        tokens = norm(tokens - tokens.mean(0))
        variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
        floor = _VARIANCE_FLOOR * variances[-len(tokens) :].mean()
        coder = self.coder.float().cpu() @ (directions * (variances + floor).rsqrt()) @ directions.T
        self.coder.copy_(coder / (tokens @ coder.T).square().mean().sqrt())


def _sample(head_rows: Tensor) -> Tensor:
    return head_rows[:: 1 + len(head_rows) // _SAMPLED_HEAD_ROWS].float().cpu()


def _ridged(matrix: Tensor, share: float) -> Tensor:
    return matrix + (share * matrix.diag().mean() + 1e-12) * torch.eye(len(matrix))
