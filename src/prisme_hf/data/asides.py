"""Asides: stray words inside a row's sentences, which stand in for wording that training lacks.

Freely worded sentences are soon learned by heart, and a new one would then be taken for prose.
"""

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..model.spelling import Spellings, spelling_table
from .rows import Indices

_KEY_WORD = 0.9  # a specificity; such a word could change the answer
_UNKNOWN = 0.25  # the share of an aside's words that are replaced by one that the task never has
_UNKNOWN_WORDS = 8000  # tokenizers number the common ones first


class Asides:
    """They are runs of the `prose`, so that only a task's key words tell a fact from it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        own_tokens: Indices,
        prose: Indices,
        ends_sentence: NDArray[np.bool_],
    ) -> None:
        own, others = (np.bincount(ids, minlength=len(tokenizer)) for ids in (own_tokens, prose))
        with np.errstate(divide="ignore"):
            ratios = ((others + 1) / len(prose)) / (own / len(own_tokens))
        # For each token, the share of its uses in the task that ordinary prose does not account
        # for. The ends of sentences count in full, since they keep one fact from the next.
        self.specificity = np.where(ends_sentence, 1, (1 - ratios).clip(min=0))
        self.is_key = self.specificity >= _KEY_WORD

        spellings = Spellings(*spelling_table(tokenizer)[: len(Spellings._fields)])
        self.starts_word = ~spellings.joins_left.bool().numpy()
        self.prose = prose[~self.is_key[prose]]
        self.starts = np.flatnonzero(self.starts_word[self.prose])
        is_unknown = self.starts_word & spellings.joins_right.bool().numpy() & (own == 0)
        self.words = np.append(self.prose[self.starts], np.flatnonzero(is_unknown)[:_UNKNOWN_WORDS])

    def put_into(self, text: list[int], rate: float, rng: np.random.Generator) -> list[int]:
        """An aside starts before a word, and goes on, with a chance of `rate` in the mean text."""
        ids = np.array(text, np.int64)
        places = np.flatnonzero(self.starts_word[ids])
        lengths = rng.geometric(1 - rng.uniform(0, 2 * rate), len(places)) - 1
        count = lengths.sum()
        offsets = rng.choice(self.starts, len(places)) - (lengths.cumsum() - lengths)
        asides = self.prose.take(offsets.repeat(lengths) + np.arange(count), mode="wrap")
        asides = np.where(rng.random(count) < _UNKNOWN, rng.choice(self.words, count), asides)
        return np.insert(ids, places.repeat(lengths), asides).tolist()
