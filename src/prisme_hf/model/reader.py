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

NEIGHBOURS = PIECES  # tokens that are mixed first, so that a word's pieces get one vector
_MOST_ANSWER_TOKENS = 256
LARGEST_DEVIATION = 8  # a text's first token has channels that are hundreds of deviations out
# Added in whitening, as a share of the mean variance, so that directions which a sample happens to
# lack are not blown up.
_VARIANCE_FLOOR = 0.3
_SAMPLED_HEAD_ROWS = 16_384
_WORTH_SHARING = 256  # tokens in one call, from which repeated ones are encoded only once


@dataclass(frozen=True)
class TextMemory(Memory):
    """What needs no trained weights. Each is [batch, positions], but for the codes."""

    ids: Tensor
    words: Tensor  # a hash of the word so far: equal for mentions of one word, and never 0
    pieces: Tensor  # how many tokens the word has so far
    # a: [..., 2 * code size]. A code is an LM-head row, projected to a short unit vector; projected
    # back, it raises that token's logit. These are the token's own, and its whole word's.
    codes: Tensor


class NewTokens(NamedTuple):
    """What the trained parts are handed of the tokens that join a text."""

    memory: TextMemory
    vectors: Tensor  # e: their rows of the LM head, centred and normed: [batch, new, d]
    # Each one and the three before it, as indices into the tail and these, flattened.
    neighbours: Tensor  # [batch, new, 4]
    neighbour_mask: Tensor  # [batch, new, 4]; False before the start of a text, and on padding

    def without_padding(self, vectors: Tensor) -> Tensor:
        """Zeros at padding, where what a backbone leaves need not even be finite."""
        return vectors.where(self.neighbour_mask[..., :1], 0)

    def neighbourhoods(self, tail: Tensor | None, new: Tensor) -> Tensor:
        """[batch, new, x] to [batch, new, 4 x]: each token's vector and the three before it."""
        every = new if tail is None else torch.cat([tail.to(new.dtype), new], 1)
        around = F.embedding(self.neighbours, every.flatten(0, 1))
        return (around * self.neighbour_mask[..., None]).flatten(2)


def tail_of(memory: Memory) -> Tensor:
    """The positions that new tokens have as neighbours, whatever padding lies among them."""
    return (memory.position_ids != PADDING).argsort(dim=1, stable=True)[:, 1 - NEIGHBOURS :]


class Reader(nn.Module):
    """Its buffers keep the names under which they are stored. Three are read through properties."""

    token_mean: Tensor  # [d]
    feature_mean: Tensor  # [taps, d]
    feature_scale: Tensor  # [taps, d]
    head_scale: Tensor  # one over the size of an entry of the LM head
    answer_ids: Tensor  # [answers]: the commonest answer tokens; -1 in places that are free
    spellings: Tensor  # see `spelling_table`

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

    @property
    def token_projection(self) -> Tensor:
        """A, [code size, d]: from a row of the LM head to its code. Its transpose leads back."""
        return self.get_buffer("coder")

    @property
    def principal_axes(self) -> Tensor:
        """V, [code size, taps * d]: whitened PCA of the features."""
        return self.get_buffer("digester")

    @property
    def answer_directions(self) -> Tensor:
        """D, [answers, d]: adding row i to h raises the logit of `answer_ids[i]` alone."""
        return self.get_buffer("dual")

    def forward(
        self, head_weight: Tensor, ids: Tensor, position_ids: Tensor, tail: TextMemory | None = None
    ) -> NewTokens:
        """`ids` and `position_ids` are [batch, new]. `tail` is the end of the text so far."""
        all_ids = ids if tail is None else torch.cat([tail.ids, ids], 1)
        earlier = [] if tail is None else [tail.position_ids]
        neighbours = _neighbours(torch.cat([*earlier, position_ids], 1) != PADDING, ids.shape[1])
        mask = torch.arange(NEIGHBOURS, device=ids.device) <= position_ids[..., None]
        words, pieces, spellings = words_of(self.spellings, all_ids.flatten()[neighbours], mask)
        spellings = spellings.flatten(0, 1)
        if ids.is_cpu and len(spellings) >= _WORTH_SHARING:
            keys = (words * len(head_weight) + ids).flatten()
            distinct, inverse = keys.unique(return_inverse=True)
            shared = spellings.new_empty(len(distinct), 4).index_copy(0, inverse, spellings)
            encoded = [part[inverse] for part in self._encode(head_weight, shared)]
        else:
            encoded = self._encode(head_weight, spellings)
        vectors, codes = (part.view(*ids.shape, -1) for part in encoded)
        memory = TextMemory(position_ids, ids, words, pieces, codes)
        return NewTokens(memory, vectors, neighbours, mask)

    def _encode(self, head_weight: Tensor, spellings: Tensor) -> list[Tensor]:
        """Each token's vector, [tokens, d], and its two codes, [tokens, 2 * code size]."""
        at = spellings.clamp(max=len(head_weight) - 1).to(head_weight.device)
        own = F.embedding(at[:, 0], head_weight)
        of_word = F.embedding(at, head_weight).mean(1)
        both = torch.stack([own, of_word], 1).to(spellings.device, self._dtype(spellings))
        vectors = norm(both - self.token_mean.to(both.dtype))
        codes = F.linear(vectors, self.token_projection).to(self.token_projection.dtype)
        return [vectors[:, 0], unit(codes).flatten(1)]

    def standardised(self, features: Features) -> Tensor:
        """[..., taps, d] to [..., taps * d]."""
        dtype = self._dtype(features)
        scale = self.feature_scale.to(dtype)
        shift = (-self.feature_mean * self.feature_scale).to(dtype)
        features = torch.addcmul(shift, norm(features.to(dtype)), scale)
        return features.clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION).flatten(-2)

    def principal_components(self, standardised: Tensor) -> Tensor:
        """All that the marks get of the features: [..., code size]."""
        return F.linear(standardised, self.principal_axes)

    def to_hidden(self, logits: Tensor, code: Tensor) -> Tensor:
        """The change to h that adds `logits` to the answer tokens', and raises a code's token."""
        return F.linear(logits, self.answer_directions.T) + self.copied(code)

    def copied(self, code: Tensor) -> Tensor:
        """The change to h, [..., d], that raises the token with this code."""
        return F.linear(code, self.token_projection.T) * (self.head_scale / code.shape[-1] ** 0.5)

    def keys(self, head_weight: Tensor, ids: Tensor) -> Tensor:
        """[..., code size]. Adding A' v to h adds a token's key times v to its logit, exactly."""
        rows = F.embedding(ids.clamp(max=len(head_weight) - 1).to(head_weight.device), head_weight)
        rows = rows.to(ids.device, self.token_mean.dtype) - self.token_mean
        return F.linear(rows, self.token_projection)

    def _dtype(self, like: Tensor) -> torch.dtype:
        """Under autocast, the widest tensors of all stay in 16 bits throughout."""
        device = like.device.type
        is_mixed = torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_mixed else self.token_projection.dtype

    # Fitting it. The algebra is done on the CPU, since not every device has it.

    @torch.no_grad()
    def initialise(self, head_weight: Tensor) -> None:
        """Until `fit_normalisation` has seen data, the whole vocabulary stands in for it."""
        rows = sample_of_head(head_weight)
        self.token_mean.copy_(rows.mean(0))
        self.head_scale.copy_((rows - rows.mean(0)).square().mean().clamp(min=1e-12).rsqrt())
        for matrix in (self.token_projection, self.principal_axes):
            nn.init.orthogonal_(matrix, gain=max(1, len(matrix) / matrix.shape[1]) ** 0.5)

    @torch.no_grad()
    def fit_normalisation(self, head_weight: Tensor, ids: Tensor, features: Features) -> None:
        """From a sample of tokens: `ids` is [tokens], and `features` [tokens, taps, d]."""
        variance, mean = torch.var_mean(norm(features.float()), 0, correction=0)
        floor = 0.01 * variance.mean(-1, keepdim=True) + 1e-4
        self.feature_mean.copy_(mean)
        self.feature_scale.copy_((variance + floor).rsqrt())
        self._find_axes(self.standardised(features).float().cpu())
        tokens = head_weight[ids.unique()].float().cpu()
        if len(tokens) > 1:
            self._spread_codes(tokens)

    @torch.no_grad()
    def add_answers(self, head_weight: Tensor, ids: Tensor) -> None:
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
        others = sample_of_head(head_weight)
        answers = head_weight[chosen].float().cpu() - others.mean(0)
        spread = ridged(others.T.cov(), 1e-3)
        across = torch.linalg.solve(spread, answers.T).T
        directions = torch.linalg.solve(ridged(across @ answers.T, 0.01), across)
        self.answer_directions[: len(chosen)] = directions.to(self.answer_directions)
        self.answer_ids[: len(chosen)] = torch.tensor(chosen).to(self.answer_ids)

    def _find_axes(self, features: Tensor) -> None:
        """By subspace iteration, which leaves random axes where the sample is too small."""
        axes = self.principal_axes.float().cpu().T[:, : features.shape[1]]
        for _ in range(4):
            axes = torch.linalg.qr(features.T @ (features @ axes) / len(features) + 0.01 * axes).Q
        projected = features @ axes
        variances, turn = torch.linalg.eigh(projected.T @ projected / len(features))
        scale = (variances + _VARIANCE_FLOOR * variances.mean() + 0.1).rsqrt()
        self.principal_axes[: len(scale)] = (axes @ turn * scale).T.to(self.principal_axes)

    def _spread_codes(self, tokens: Tensor) -> None:
        """Whiten A on the data's tokens, so that their codes are as unlike as can be.

        A pretrained model's digits are nearly parallel, and a random projection would blur them.
        """
        self.token_mean.copy_(tokens.mean(0))
        tokens = norm(tokens - tokens.mean(0))
        variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
        floor = _VARIANCE_FLOOR * variances[-len(tokens) :].mean()
        scaled = directions * (variances + floor).rsqrt()
        projection = self.token_projection.float().cpu() @ scaled @ directions.T
        self.token_projection.copy_(projection / (tokens @ projection.T).square().mean().sqrt())


def _neighbours(attention_mask: Tensor, new: int) -> Tensor:
    """`NewTokens.neighbours` of the last `new` positions. Padding between tokens is skipped."""
    batch, length = attention_mask.shape
    back = torch.arange(NEIGHBOURS, device=attention_mask.device)
    ranks = (attention_mask.cumsum(1)[:, -new:, None] - 1 - back).clamp(min=0)
    by_rank = (~attention_mask).argsort(dim=1, stable=True)
    positions = by_rank.gather(1, ranks.flatten(1)).view_as(ranks)
    return positions + length * torch.arange(batch, device=back.device)[:, None, None]


def sample_of_head(head_weight: Tensor) -> Tensor:
    return head_weight[:: 1 + len(head_weight) // _SAMPLED_HEAD_ROWS].float().cpu()


def ridged(matrix: Tensor, share: float) -> Tensor:
    return matrix + (share * matrix.diag().mean() + 1e-12) * torch.eye(len(matrix))
