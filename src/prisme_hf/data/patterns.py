"""The regular expressions that find a final answer in a longer one."""

import re

from ..errors import PrismeError

PATTERN_PRESETS = {
    "####": r"####\s*(.+)",
    # Braces may nest two deep, as in \boxed{\frac{1}{\sqrt{2}}}.
    "boxed": r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
}
# A model that was never taught to stop goes on after its answer; these give it a fair score.
PATTERN_PRESETS |= {"first-line": r"\A\s*(.*)", "first-word": r"\A\W*(\w+)"}
PATTERN_PRESETS |= {"gsm8k": PATTERN_PRESETS["####"], "\\boxed{}": PATTERN_PRESETS["boxed"]}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(PATTERN_PRESETS.get(pattern, pattern))
    except re.error as error:
        raise PrismeError(
            f"the answer pattern {pattern!r} is neither a regular expression ({error}) "
            f"nor a preset: {', '.join(PATTERN_PRESETS)}"
        ) from None
