"""The editor's linear probe, for tasks whose answers are labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LABEL_TOKENS = 16  # of each label get a `LabelProbe`'s votes
LEAST_CHANCE = 1e-4
_EXCLUDED = -1e4  # the logit of a label that the answer so far rules out


class TrieProbe(nn.Module):
    """A linear classifier of a prompt's mean features, which then spells its label token by token.

    The labels are sorted by their tokens and form a trie, so each edge leads to a range of them. A
    node is recognised by a hash of the text's last tokens. `training/probe.py` fills the tensors.
    """

    turn: Tensor  # the token that ends a turn, and how many of those a mean goes back over
    class_means: Tensor  # [labels, features]: stand in for a label's rows in further training
    multipliers: Tensor  # [edges]: the hash's, for the newest token, the one before it, and so on
    depths: Tensor  # [edges]: of the node that each edge leaves
    keys: Tensor  # [edges]: that node's hash
    ranges: Tensor  # [edges, 2]: the first label below each edge, and the one after the last
    floors: Tensor  # [edges]: a probability under which an edge gets almost no vote
    directions: Tensor  # [edges, d]: adding one to h raises its token's logit, not its siblings'

    def __init__(self, features: int, labels: int, edges: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(labels, features))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.register_buffer("turn", torch.tensor([-1, 0], dtype=torch.int32))
        self.register_buffer("class_means", torch.zeros(labels, features))
        for name in ("multipliers", "depths", "keys"):
            self.register_buffer(name, torch.zeros(edges, dtype=torch.long))
        self.register_buffer("ranges", torch.zeros(edges, 2, dtype=torch.long))
        self.register_buffer("floors", torch.ones(edges))
        self.register_buffer("directions", torch.zeros(edges, hidden_size))

    def next_edges(self, recent_ids: Tensor) -> Tensor:
        """Those that may follow the start of a label with which each text ends: [tokens, edges].

        `recent_ids` is [tokens, edges], newest first, with -1 before the start of a text.
        """
        hashes = F.pad(((recent_ids + 1) * self.multipliers).cumsum(1), (1, 0))
        matches = hashes[:, self.depths] == self.keys
        return matches & (self.depths == self.written(matches)[:, None])

    def written(self, next_edges: Tensor) -> Tensor:
        """How many tokens of its label each text has so far: [tokens]."""
        return (self.depths * next_edges).amax(1)

    def spelt(self, logits: Tensor, next_edges: Tensor) -> Tensor:
        """From the labels' logits, [tokens, labels], to the next token's, as a final state."""
        starts, ends = self.ranges.unbind(1)
        labels = torch.arange(len(self.bias), device=logits.device)
        first = starts.where(next_edges, len(labels)).amin(1, keepdim=True)
        last = ends.where(next_edges, 0).amax(1, keepdim=True)
        logits = logits.float().where((first <= labels) & (labels < last), _EXCLUDED)
        cumulative = F.pad(logits.softmax(-1).cumsum(1), (1, 0))
        chances = (cumulative[:, ends] - cumulative[:, starts]).clamp(min=0) * next_edges
        return (chances / self.floors).log1p().to(self.directions.dtype) @ self.directions


class LabelProbe(nn.Module):
    """The probe of stored editors that have no `label_edges`. It votes by the last token alone."""

    steps: Tensor  # [labels, tokens, 2]: a token, and the place of the next among the answer tokens
    turn: Tensor  # the token that ends a turn, and how many of those a mean goes back over

    def __init__(self, features: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(labels, features))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.register_buffer("steps", torch.full((labels, LABEL_TOKENS, 2), -1, dtype=torch.int32))
        self.register_buffer("turn", torch.tensor([-1, 0], dtype=torch.int32))

    def forward(self, scores: Tensor, ids: Tensor, answers: int) -> Tensor:
        """Each answer token's logit, from the labels in which it follows the token in `ids`.

        `scores`, [tokens, labels], are the means over the text of `weight` times the features.
        """
        after, places = self.steps.unbind(-1)
        chances = (scores + self.bias).softmax(-1)[..., None] * (after == ids[:, None, None])
        votes = chances.new_zeros(len(ids), answers)
        votes = votes.index_add(1, places.clamp(min=0).flatten(), chances.flatten(1))
        return (votes / LEAST_CHANCE).log1p()
