"""Burying a prompt's sentences in ordinary prose, so that short rows prepare for long documents.

The prose, in `prose.txt`, is model-written.
"""

import re

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .asides import Asides
from .generated_negatives import packaged_lines
from .rows import Indices, TokenRows, common_prefix
from .sentences import sentences_of

PROSE_TOKENS = 48  # in a buried training row

_ENDS_SENTENCE = re.compile(r"[.!?;。！？；][\"')]*$|\n")  # noqa: RUF001
_SAMPLED_ROWS = 2000
# A few pages of prose would be learned by heart. So these shares of its tokens are replaced: by any
# token of the vocabulary, and by one of the task's own, which must not be taken for a fact.
_FROM_THE_VOCABULARY = 0.25
_FROM_THE_TASK = 0.05
_SAMPLE_SIZE = 64
_PROSE_IN_THE_SAMPLE = 192  # tokens in a row


class Haystack:
    """Prose to bury the rows of one task in. With `rewords`, their sentences can get asides too."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, rows: TokenRows, rewords: bool = False
    ) -> None:
        lines = packaged_lines("prose.txt")
        sentences = [" " + text for line in lines for text in sentences_of(line)]
        encoded = tokenizer(sentences, add_special_tokens=False)["input_ids"]
        self.sentences = [np.array(ids) for ids in encoded]
        self.vocabulary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)

        self.rows = rows
        prompts = rows[:: 1 + len(rows) // _SAMPLED_ROWS].prompts()
        self.own_tokens = np.concatenate(prompts)
        # What all prompts start and end with, such as a template and a cue, stays in one piece.
        self.opening = len(common_prefix(prompts))
        self.ending = len(common_prefix([prompt[::-1] for prompt in prompts]))
        prose = np.concatenate(self.sentences)
        distinct = np.union1d(self.own_tokens, prose)
        texts = tokenizer.batch_decode(distinct[:, None].tolist())
        self.ends_sentence = np.zeros(len(tokenizer), bool)
        self.ends_sentence[distinct] = [bool(_ENDS_SENTENCE.search(text)) for text in texts]
        self.asides = (
            Asides(tokenizer, self.own_tokens, prose, self.ends_sentence) if rewords else None
        )

    def bury(
        self,
        rows: TokenRows,
        seeds: Indices,
        tokens: int,
        is_varied: bool = True,
        aside_rate: float = 0,
    ) -> tuple[TokenRows, list[NDArray[np.bool_]]]:
        """Each row with about `tokens` of prose among its sentences; and which tokens are prose.

        A row's last sentence, which is taken to be its question, stays last and as it is.
        Asides do not count as prose.
        """
        pairs = []
        masks = []
        for row, seed in enumerate(seeds.tolist()):
            rng = np.random.default_rng(seed)
            prompt, answer = rows.pair(row)
            if self.asides and aside_rate:
                facts = slice(*self._gaps(prompt)[[0, -1]])
                prompt[facts] = self.asides.put_into(prompt[facts], aside_rate, rng)
            prose = self._prose(tokens, rng)
            gaps = np.sort(rng.choice(self._gaps(prompt), len(prose)))
            before = np.repeat(gaps, [len(sentence) for sentence in prose])
            ids = np.concatenate(prose)
            ids = self._varied(ids, rng) if is_varied else ids
            pairs.append((np.insert(prompt, before, ids).tolist(), answer))
            masks.append(np.insert(np.zeros(len(prompt), bool), before, True))
        return TokenRows.from_pairs(pairs), masks

    def half_buried(self, seed: int) -> TokenRows:
        """The task's rows, every second one in prose, for a model that trains on fixed rows."""
        rows = self.rows[1::2]
        seeds = np.random.default_rng(seed).integers(2**31, size=len(rows))
        buried, _ = self.bury(rows, seeds, PROSE_TOKENS)
        return self.rows[::2] + buried

    def sample(self, context: int | None) -> TokenRows | None:
        """Some of the task's rows in plain prose, for the backbone to read: those that it can."""
        rows = self.rows[:_SAMPLE_SIZE]
        buried, _ = self.bury(rows, np.arange(len(rows)), _PROSE_IN_THE_SAMPLE, is_varied=False)
        return buried[np.flatnonzero(buried.lengths <= (context or np.inf))] or None

    def _gaps(self, prompt: list[int]) -> Indices:
        """The positions at which a sentence starts."""
        is_end = self.ends_sentence[prompt]
        starts = 1 + np.flatnonzero(is_end & ~np.append(False, is_end[:-1]))
        is_inside = (starts > self.opening) & (starts < len(prompt) - self.ending)
        return np.append(min(self.opening, len(prompt) - 1), starts[is_inside])

    def _prose(self, tokens: int, rng: np.random.Generator) -> list[Indices]:
        sentences: list[Indices] = []
        while tokens > 0:
            sentences.append(self.sentences[rng.integers(len(self.sentences))])
            tokens -= len(sentences[-1])
        return sentences

    def _varied(self, ids: Indices, rng: np.random.Generator) -> Indices:
        # Tokenizers number common tokens first, so a low rank is drawn more often.
        ranks = (len(self.vocabulary) * rng.random(len(ids)) ** 3).astype(int)
        draws = rng.random(len(ids))
        ids = np.where(draws < _FROM_THE_VOCABULARY, self.vocabulary[ranks], ids)
        own = rng.choice(self.own_tokens, len(ids))
        if self.asides:  # in free wording, a key word among others may well be a fact
            own = np.where(self.asides.is_key[own], ids, own)
        return np.where(draws > 1 - _FROM_THE_TASK, own, ids)
