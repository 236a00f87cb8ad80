"""What stands between a plain prompt and its answer."""

import re
from collections import Counter
from collections.abc import Sequence

SEPARATOR = "\nAnswer:"
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters, with their punctuation.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff00-\uff9f\U00020000-\U0003ffff"
_ENDS_IN_A_SIGN = re.compile(r"[:\uff1a=>\u2192]\s*\Z")
_NEARLY_ALL = 0.9


def as_new_word(answer: str) -> str:
    """With the space that makes it tokenise like its mention in a text, if its script has any."""
    return answer if re.match(rf"[\s{UNSPACED}]|\Z", answer) else f" {answer}"


def separator_for(prompts: Sequence[str]) -> str:
    """Nothing if the prompts already end in a cue: a sign such as a colon, or the same word.

    Without one, a model takes a text's last character, such as its full stop, for the cue.
    """
    cued = sum(bool(_ENDS_IN_A_SIGN.search(prompt)) for prompt in prompts)
    last_words = Counter(prompt.split()[-1] for prompt in prompts)
    alike = max(last_words.values(), default=0)
    return "" if max(cued, alike) >= _NEARLY_ALL * len(prompts) else SEPARATOR
