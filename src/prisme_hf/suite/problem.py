"""What every family produces, and the vocabulary they share."""

from collections.abc import Hashable
from dataclasses import dataclass

# Letters that read as words or digits (a, i, l, o) are left out. No template opens with a name,
# so a name always follows a space and tokenises like the answer that repeats it.
NAMES = tuple("bcdefghjkmnpqrstuvwxyz")
DIGITS = tuple(range(10))


@dataclass(frozen=True)
class Problem:
    """One sampled problem in one wording."""

    question: str
    answer: int | str
    # What a guesser would choose from, in order of mention.
    candidates: tuple[int | str, ...]
    # The problem without its template and names: equal for one problem under other words.
    essence: Hashable
