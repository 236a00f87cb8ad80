"""How examples become tokens, and generations become answers. Saved with what was trained."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..errors import PrismeError
from ..storage import read_json, write_json
from .examples import Example, Messages
from .rows import TokenRows

FILE = "prompting.json"
PATTERN_PRESETS = {
    "####": r"####\s*(.+)",
    # Braces may nest two deep, as in \boxed{\frac{1}{\sqrt{2}}}.
    "boxed": r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
}
# A model that was never taught to stop goes on after its answer; these give it a fair score.
PATTERN_PRESETS |= {"first-line": r"\A\s*(.*)", "first-word": r"\A\W*(\w+)"}
PATTERN_PRESETS |= {"gsm8k": PATTERN_PRESETS["####"], "\\boxed{}": PATTERN_PRESETS["boxed"]}
_ENCODE_ROWS = 10_000


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(PATTERN_PRESETS.get(pattern, pattern))
    except re.error as error:
        raise PrismeError(
            f"the answer pattern {pattern!r} is neither a regular expression ({error}) "
            f"nor a preset: {', '.join(PATTERN_PRESETS)}"
        ) from None


@dataclass(frozen=True)
class Prompting:
    chat: bool = False
    stop_token_ids: tuple[int, ...] = ()  # the first ends every answer in training
    max_new_tokens: int = 32
    answer_pattern: str | None = None

    @classmethod
    def for_tokenizer(
        cls, tokenizer: PreTrainedTokenizerBase, chat: bool | None = None
    ) -> "Prompting":
        """By default, a chat template is used wherever there is one."""
        if chat and not tokenizer.chat_template:
            raise PrismeError(f"{tokenizer.name_or_path} has no chat template; choose a chat model")
        chat = bool(tokenizer.chat_template) if chat is None else chat
        stops = [_end_of_turn(tokenizer) if chat else None, tokenizer.eos_token_id]
        stop_token_ids = tuple(dict.fromkeys(stop for stop in stops if stop is not None))
        if not stop_token_ids:
            raise PrismeError(f"{tokenizer.name_or_path} has no end-of-text token to end answers")
        return cls(chat, stop_token_ids)

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Prompting":
        stored = read_json(path)
        return cls(stop_token_ids=tuple(stored.pop("stop_token_ids")), **stored)

    def encode_prompts(
        self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str | Messages]
    ) -> list[list[int]]:
        return self._encode(tokenizer, [self._render(tokenizer, prompt) for prompt in prompts])

    def encode(self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]) -> TokenRows:
        """Prompts get the very tokens they will have at generation; answers follow, then stop."""
        pairs = []
        for start in range(0, len(examples), _ENCODE_ROWS):
            chunk = examples[start : start + _ENCODE_ROWS]
            texts = [self._render(tokenizer, example.prompt) for example in chunk]
            answers = [e.answer.strip() if self.chat and e.prompt else e.answer for e in chunk]
            wholes = self._encode(tokenizer, [t + a for t, a in zip(texts, answers, strict=True)])
            prompts = self._encode(tokenizer, texts)
            for prompt, whole, answer in zip(prompts, wholes, answers, strict=True):
                merged = whole[: len(prompt)] != prompt
                ids = _encode_apart(tokenizer, answer) if merged else whole[len(prompt) :]
                pairs.append((prompt, [*ids, self.stop_token_ids[0]]))
        return TokenRows.from_pairs(pairs)

    def final_answer(self, text: str) -> str | None:
        """What exact match compares: the pattern's last match (None without one), or all of it."""
        if self.answer_pattern is None:
            return text.strip()
        matches = list(compile_pattern(self.answer_pattern).finditer(text))
        return matches[-1].group(matches[-1].lastindex or 0).strip() if matches else None

    def reference(self, answer: str) -> str:
        """The final answer of a worked solution. A bare answer stands for itself."""
        return self.final_answer(answer) or answer.strip()

    def _render(self, tokenizer: PreTrainedTokenizerBase, prompt: str | Messages) -> str:
        if isinstance(prompt, str) and not (self.chat and prompt):
            return prompt
        if not self.chat:  # a base model reads a conversation as a script
            assert not isinstance(prompt, str)
            turns = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in prompt)
            return f"{turns}Assistant:\n"
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def _encode(self, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
        # A chat template writes its own special tokens. Callers check lengths, and say more.
        options = {"add_special_tokens": not self.chat, "return_attention_mask": False}
        return tokenizer(texts, verbose=False, **options)["input_ids"]


def _encode_apart(tokenizer: PreTrainedTokenizerBase, answer: str) -> list[int]:
    """The answer's own tokens, without the space that some tokenizers put before a new text."""
    anchor, joined, alone = tokenizer(["\n", f"\n{answer}", answer], add_special_tokens=False)[
        "input_ids"
    ]
    return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which the template closes an answer; it is often not EOS."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
    tail = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2]
    ids = tokenizer(tail, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in tokenizer.added_tokens_decoder), None)


def require_fit(examples: Sequence[Example], lengths: Sequence[int], context: int | None) -> None:
    """Refuse examples longer than the model's context, rather than cut them."""
    too_long = [(e, n) for e, n in zip(examples, lengths, strict=True) if context and n > context]
    if too_long:
        example, length = too_long[0]
        others = f", and {len(too_long) - 1} more examples are too long" if too_long[1:] else ""
        raise PrismeError(
            f"{example.where}: {length} tokens do not fit the model's context of {context}{others}"
        )
