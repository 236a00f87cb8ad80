"""The editor's probe for tasks whose answers are spans: the pointer's choice, token by token.

Nothing tells an editor where a prompt ends. So it looks for the cue that ended the prompts in
training, and takes what follows for the start of a span.
`training/span_tables.py` fills the tables.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .heads import CHANNELS, BorrowedHeads
from .layers import unit
from .matching import Prompts
from .memory import at_positions, window
from .pointer import EXCLUDED, OTHER_ANSWERS, SPAN_TOKENS, Pointer, following
from .reader import Reader, TextMemory
from .settings import EditorSettings

CUES = 16
CUE_TOKENS = 16
ANY_TOKEN = -2  # in a cue, before its start
_CUES_TRIED = 4  # the latest, since an answer may hold one too, as 7:30 holds a colon
_RECENT = SPAN_TOKENS + 2 + CUE_TOKENS  # an answer with its opening, and the cue before it
_COMPARED = 192  # channels of each tap, by which states are compared
_CANDIDATES = 8  # next tokens that get a vote
_LEAST_CHANCE = 1e-3
_TINY = 1e-12


class TokenFacts(NamedTuple):
    """The rows of the table, which have an entry for each token id."""

    # A random number for each of its bytes but white space, added up. So a text has one checksum
    # however it is cut into tokens. Anagrams share theirs, which only adds a rival for a vote.
    checksum: Tensor
    opening: Tensor  # the first token of an answer that starts with its text
    starts_with_space: Tensor
    has_full_stop: Tensor  # which ends a sentence if a space follows
    ends_sentence: Tensor  # whatever follows
    ends_line: Tensor
    is_question_mark: Tensor
    shape: Tensor  # 1 if it starts with a digit, 2 with a capital, 3 with punctuation; else 0


class Answer(NamedTuple):
    """What has been written of it. All but the length are [tokens, 1]."""

    length: Tensor
    is_found: Tensor  # or no answer is under way
    checksum: Tensor
    first: Tensor  # its first token
    is_after_blank: Tensor  # whether its newest is white space


class SpanProbe(nn.Module):
    facts: Tensor  # [facts, vocabulary]: `TokenFacts`
    rarity: Tensor  # [vocabulary]
    cues: Tensor  # [cues, tokens], newest first: how prompts end
    ending_length: Tensor  # how many last tokens all prompts shared, the cue's among them
    listed_ids: Tensor  # [1 + other answers]: the stop token, and the first of each; else -1
    listed_keys: Tensor  # [1 + other answers, code size]

    def __init__(self, settings: EditorSettings, hidden_size: int) -> None:
        super().__init__()
        self.taps = settings.taps
        compared = self.taps * min(_COMPARED, hidden_size)
        self.state_sizes = [settings.code_size, compared, CHANNELS]  # the parts of `states_of`
        tokens = settings.span_vocabulary
        self.heads = BorrowedHeads(hidden_size)
        self.pointer = Pointer(settings)
        self.register_buffer("facts", torch.zeros(len(TokenFacts._fields), tokens).int())
        self.register_buffer("rarity", torch.ones(tokens))
        self.register_buffer("cues", torch.zeros(CUES, CUE_TOKENS).int())
        self.register_buffer("ending_length", torch.ones(()).int())
        self.register_buffer("listed_ids", torch.full((1 + OTHER_ANSWERS,), -1).int())
        self.register_buffer("listed_keys", torch.zeros(1 + OTHER_ANSWERS, settings.code_size))

    def read(self, reader: Reader, head_weight: Tensor, ids: Tensor, states: Tensor) -> Tensor:
        """What it keeps of each token, side by side: its states, and the keys that spell it."""
        spellings = torch.stack([ids, self.facts_of(ids).opening], -1)
        keys = reader.keys(head_weight, spellings).flatten(-2)
        return torch.cat([states, keys.to(states.dtype)], -1)

    def states_of(self, features: Tensor, components: Tensor) -> Tensor:
        """From standardised features. Any channels give a cosine, so it takes each tap's first."""
        features = torch.unflatten(features, -1, (self.taps, -1))
        compared = unit(features[..., :_COMPARED]).flatten(-2)
        return torch.cat([components, compared, self.heads(features)], -1)

    def forward(
        self, reader: Reader, memory: TextMemory, kept: Tensor, sequences: Tensor, positions: Tensor
    ) -> Tensor:
        """Its term of h', [tokens, d]; zero where no answer is under way. `kept` is `read`'s."""
        ids = memory.ids[sequences]
        position_ids = memory.position_ids[sequences, positions]
        places = torch.arange(memory.length, device=ids.device)
        in_text = places >= (positions - position_ids)[:, None]
        facts = self.facts_of(ids)
        checksums = facts.checksum * in_text
        recent = window(memory.ids[..., None] + 1, sequences, positions, position_ids, _RECENT)
        of_spans = span_checksums(checksums)
        answer = self._answer_so_far(recent[..., 0] - 1, of_spans, positions)
        ends_alike = (following(checksums) == 0) == answer.is_after_blank[..., None]
        is_so_far = (of_spans == answer.checksum[..., None]) & ends_alike

        last = positions - answer.length
        mask = in_text & (places <= last[:, None])
        sizes = [sum(self.state_sizes), 2 * self.listed_keys.shape[1]]
        states, keys = kept[sequences].split(sizes, -1)
        prompts = self.prompts(ids, memory.words[sequences], memory.pieces[sequences], states, mask)
        chances = self._next_chances(self.logits(prompts, last), answer, is_so_far, facts.opening)

        is_new = (answer.length == 0)[:, None]
        own_keys, opening_keys = keys.float().chunk(2, -1)
        keys = opening_keys.where(is_new[..., None], own_keys)
        keys = torch.cat([keys, self.listed_keys.expand(len(ids), -1, -1)], 1)
        tokens = facts.opening.where(is_new, ids)
        tokens = torch.cat([tokens, self.listed_ids.expand(len(ids), -1)], 1)
        return F.linear(_voted(chances, tokens, keys), reader.token_projection.T)

    def prompts(
        self, ids: Tensor, words: Tensor, pieces: Tensor, states: Tensor, mask: Tensor
    ) -> Prompts:
        """All are [prompts, positions], but for the `states_of` the tokens."""
        facts = self.facts_of(ids)
        to_come = mask.sum(1, keepdim=True) - mask.cumsum(1)
        # The ending belongs to the last sentence, as does the token before it.
        may_end = mask & (to_come > self.ending_length)
        is_before_space = F.pad(facts.starts_with_space, (0, 1))[:, 1:]
        ends_sentence = facts.ends_sentence + facts.has_full_stop * is_before_space

        def later(ends: Tensor) -> Tensor:
            ends = ((ends > 0) & may_end).long()
            return (ends.sum(1, keepdim=True) - ends.cumsum(1) + ends) * mask

        sentences = later(ends_sentence)
        is_question_mark = (facts.is_question_mark > 0) & mask
        questioned = sentences.where(is_question_mark, mask.shape[1]).amin(1, keepdim=True)
        shapes = facts.shape[..., None] == torch.arange(1, 4, device=ids.device)
        components, states, heads = states.split(self.state_sizes, -1)
        return Prompts(
            mask=mask,
            words=words * mask,
            rarity=self.rarity[ids.clamp(max=len(self.rarity) - 1)] * mask,
            is_blank=(facts.checksum == 0) & mask,
            continues=(pieces > 1) & mask,
            shapes=(shapes & mask[..., None]).float(),
            asks=((sentences == 0) | (sentences == questioned)) & mask,
            sentences=sentences,
            lines=later(facts.ends_line),
            components=components * mask[..., None],
            states=torch.unflatten(states, -1, (self.taps, -1)),
            heads=heads,
        )

    def logits(self, prompts: Prompts, last: Tensor, kept: Tensor | None = None) -> Tensor:
        """Of every span, and then of the other answers: [prompts, positions * 32 + 10]."""
        spans, others = self.pointer(prompts, last, kept)
        return torch.cat([spans.flatten(1), others.where(self.listed_ids[1:] >= 0, EXCLUDED)], 1)

    def facts_of(self, ids: Tensor) -> TokenFacts:
        """A token that the table lacks is blank."""
        size = self.facts.shape[1]
        facts = self.facts.index_select(1, ids.clamp(0, size - 1).flatten()).long()
        return TokenFacts(*(facts.view(-1, *ids.shape) * ((ids >= 0) & (ids < size))))

    def _answer_so_far(self, recent: Tensor, of_spans: Tensor, positions: Tensor) -> Answer:
        """The longest run of `recent` tokens that follows a cue, and stands before that too."""
        lengths = torch.arange(SPAN_TOKENS + 2, device=recent.device)
        endings = recent[:, lengths[:, None] + torch.arange(CUE_TOKENS, device=recent.device)]
        differs = (endings[:, :, None] != self.cues) & (self.cues != ANY_TOKEN)
        is_cued = differs.sum(-1).amin(-1) == 0  # [tokens, lengths]
        tried = lengths.where(is_cued, len(lengths)).topk(_CUES_TRIED, largest=False).values
        is_cued = tried < len(lengths)
        tried = tried * is_cued
        sums = F.pad(self.facts_of(recent).checksum.cumsum(1), (1, 0)).gather(1, tried)

        places = torch.arange(of_spans.shape[1], device=recent.device)[None]
        ends = following(places, beyond=2**30)[:, None]
        is_before = ends <= (positions[:, None] - tried)[..., None, None]
        is_copy = (of_spans[:, None] == sums[..., None, None]) & is_before
        is_answer = is_cued & ((sums == 0) | (is_copy.flatten(2).sum(-1) > 0))
        best = ((tried + 1) * is_answer).argmax(1, keepdim=True)
        found, length, checksum = (each.gather(1, best) for each in (is_answer, tried, sums))
        first = recent.gather(1, (length - 1).clamp(min=0))
        is_after_blank = self.facts_of(recent[:, :1]).checksum == 0
        return Answer(length[:, 0], found, checksum, first, is_after_blank)

    def _next_chances(
        self, logits: Tensor, answer: Answer, is_so_far: Tensor, openings: Tensor
    ) -> Tensor:
        """That the next token is each position's, or a listed one: [tokens, positions + 11].

        `is_so_far`, [tokens, positions, 32], is whether a span spells what has been written.
        """
        chances = logits.softmax(-1)
        spans, others = chances[:, :-OTHER_ANSWERS], chances[:, -OTHER_ANSWERS:]
        spans = spans.reshape(len(spans), -1, SPAN_TOKENS)
        is_new = (answer.length == 0)[:, None]
        others = others * (is_new | (answer.first == self.listed_ids[1:]))
        # Some answers open with a token of white space, and only then with the text's own.
        starts = spans.sum(-1) * (is_new | (openings == answer.first)) * (answer.checksum == 0)
        goes_on, stops = _continuations(spans, is_so_far)
        by_place = starts + goes_on
        total = by_place.sum(1, keepdim=True) + stops + others.sum(1, keepdim=True)
        chances = torch.cat([by_place, stops, others * is_new], 1) / total.clamp(min=_TINY)
        return chances * answer.is_found


def span_checksums(checksums: Tensor) -> Tensor:
    """From each token's, [prompts, positions], to those of the spans, [prompts, positions, 32]."""
    return following(checksums).cumsum(-1)


def _continuations(spans: Tensor, is_so_far: Tensor) -> tuple[Tensor, Tensor]:
    """Of the `spans` that start as the answer: the chance that each position is next, or none."""
    ended = spans * is_so_far
    longer = F.pad(spans[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1) * is_so_far
    length = spans.shape[1]
    places = torch.arange(length, device=spans.device)
    nexts = following(places[None] + 1).flatten(1).expand(len(spans), -1)
    by_place = spans.new_zeros(len(spans), length + 1).scatter_add(1, nexts, longer.flatten(1))
    return by_place[:, :length], ended.sum((1, 2))[:, None]


def _voted(chances: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    """A code whose product with each likely token's key is that token's vote: [tokens, code size].

    `chances` and `tokens` are [tokens, candidates]. Keys are far from orthogonal, so each is met
    along what is left of it beside the earlier ones, as in Gram-Schmidt.
    """
    tie_break = 1 + 1e-6 * torch.arange(chances.shape[1], device=chances.device)
    likeliest = (chances * tie_break).topk(_CANDIDATES).indices
    is_same = tokens.gather(1, likeliest)[..., None] == tokens[:, None]
    votes = ((chances[:, None] * is_same).sum(-1) / _LEAST_CHANCE).log1p()
    # A candidate of next to no chance fades out, so that it matters little which such is taken.
    shares = (10 * chances.gather(1, likeliest) / _LEAST_CHANCE).clamp(max=1)
    keys = rest = at_positions(keys, likeliest)
    code = torch.zeros_like(keys[:, 0])
    for rank in range(_CANDIDATES):
        key, own = keys[:, rank], rest[:, rank]
        step = (
            shares[:, rank, None] * own / (_dot(own, own) + 0.01 * _dot(key, key)).clamp(min=_TINY)
        )
        code = code + step * (votes[:, rank, None] - _dot(key, code))
        rest = rest - _dot(rest, own[:, None]) * step[:, None]
    return code


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1, keepdim=True)
