"""How examples become tokens, and generations become answers. Saved with what was trained."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..errors import PrismeError
from ..storage import read_json, write_json
from .chat import answer_marker, chat_answer, chat_prompt, end_of_turn, script_prompt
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


def greedy_config(stops: Sequence[int]) -> GenerationConfig:
    """In place of a model's own sampling, penalties and length limits."""
    return GenerationConfig(
        do_sample=False, eos_token_id=list(stops) or None, pad_token_id=stops[0] if stops else 0
    )


@dataclass(frozen=True)
class Prompting:
    chat: bool = False
    stop_token_ids: tuple[int, ...] = ()  # the first ends every answer in training
    max_new_tokens: int = 32
    answer_pattern: str | None = None
    answer_marker: str | None = None  # after which the answer proper starts, such as </think>
    prompt_template: str | None = None  # by which files' columns become prompts
    script: bool = False  # trained on conversations with no chat template, so text is a user's turn

    @classmethod
    def for_tokenizer(
        cls, tokenizer: PreTrainedTokenizerBase, chat: bool | None = None
    ) -> "Prompting":
        """By default, a chat template is used wherever there is one."""
        if chat and not tokenizer.chat_template:
            raise PrismeError(f"{tokenizer.name_or_path} has no chat template; choose a chat model")
        chat = bool(tokenizer.chat_template) if chat is None else chat
        stops = [end_of_turn(tokenizer) if chat else None, tokenizer.eos_token_id]
        stop_token_ids = tuple(dict.fromkeys(stop for stop in stops if stop is not None))
        if not stop_token_ids:
            raise PrismeError(f"{tokenizer.name_or_path} has no end-of-text token to end answers")
        return cls(chat, stop_token_ids, answer_marker=answer_marker(tokenizer) if chat else None)

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Prompting":
        stored = read_json(path)
        return cls(stop_token_ids=tuple(stored.pop("stop_token_ids")), **stored)

    def greedy(self) -> GenerationConfig:
        return greedy_config(self.stop_token_ids)

    def encode_prompts(
        self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str | Messages]
    ) -> list[list[int]]:
        examples = [Example("", prompt, "", "the prompt") for prompt in prompts]
        return self._tokenise(tokenizer, examples, [self._prompt(tokenizer, e) for e in examples])

    def encode_asked(self, tokenizer: PreTrainedTokenizerBase, example: Example) -> list[int]:
        """A conversation's prompt. To a model trained on plain prompts, a lone message is one."""
        first, *others = example.turns()
        if first["role"] == "user" and not others:
            example = replace(example, prompt=first["content"])
        return self._tokenise(tokenizer, [example], [self._prompt(tokenizer, example)])[0]

    def encode(self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]) -> TokenRows:
        """Prompts get the very tokens they will have at generation; answers follow, then stop."""
        pairs = []
        stop = self.stop_token_ids[0]
        for start in range(0, len(examples), _ENCODE_ROWS):
            chunk = examples[start : start + _ENCODE_ROWS]
            texts = [self._prompt(tokenizer, example) for example in chunk]
            answers = [self._answer(tokenizer, *pair) for pair in zip(chunk, texts, strict=True)]
            joined = [text + answer for text, answer in zip(texts, answers, strict=True)]
            wholes = self._tokenise(tokenizer, chunk, joined)
            prompts = self._tokenise(tokenizer, chunk, texts)
            for prompt, whole, answer in zip(prompts, wholes, answers, strict=True):
                merged = whole[: len(prompt)] != prompt
                ids = _encode_apart(tokenizer, answer) if merged else whole[len(prompt) :]
                pairs.append((prompt, [*ids, stop]))
        return TokenRows.from_pairs(pairs)

    def answer_proper(self, text: str) -> str:
        return text.rpartition(self.answer_marker)[2] if self.answer_marker else text

    def final_answer(self, text: str) -> str | None:
        """What exact match compares: the pattern's last match (None without one), or all of it."""
        text = self.answer_proper(text)
        if self.answer_pattern is None:
            return text.strip()
        matches = list(compile_pattern(self.answer_pattern).finditer(text))
        return matches[-1].group(matches[-1].lastindex or 0).strip() if matches else None

    def reference(self, example: Example, prediction: str | None = None) -> str | None:
        """The accepted final answer that `prediction` is, or else the first.

        A bare answer stands for itself. A turn that only calls tools has none, and only a loss.
        """
        answers = (example.answer, *example.also_accepted)
        finals = [self.final_answer(answer) or answer.strip() for answer in answers]
        return (prediction if prediction in finals else finals[0]) or None

    def _is_chat(self, example: Example) -> bool:
        return self.chat and bool(example.prompt)

    def _prompt(self, tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
        if self._is_chat(example):
            return chat_prompt(tokenizer, example)
        is_turns = self.script and example.prompt
        return script_prompt(replace(example, prompt=example.turns()) if is_turns else example)

    def _answer(self, tokenizer: PreTrainedTokenizerBase, example: Example, prompt: str) -> str:
        """Up to the stop token."""
        if not self._is_chat(example):
            return example.answer
        written = chat_answer(tokenizer, example, prompt)
        return written.rsplit(tokenizer.decode(self.stop_token_ids[:1]), 1)[0]

    def _tokenise(
        self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], texts: list[str]
    ) -> list[list[int]]:
        """A chat template writes its own special tokens, and other text gets the tokenizer's."""
        ids: dict[int, list[int]] = {}
        for is_chat in (True, False):
            if own := [
                n for n, example in enumerate(examples) if self._is_chat(example) == is_chat
            ]:
                # Callers check lengths, and say more than the tokenizer's warning would.
                options = {"add_special_tokens": not is_chat, "verbose": False}
                ids |= zip(
                    own, tokenizer([texts[n] for n in own], **options).input_ids, strict=True
                )
        return [ids[number] for number in range(len(texts))]


def _encode_apart(tokenizer: PreTrainedTokenizerBase, answer: str) -> list[int]:
    """The answer's own tokens, without the space that some tokenizers put before a new text."""
    anchor, joined, alone = tokenizer(["\n", f"\n{answer}", answer], add_special_tokens=False)[
        "input_ids"
    ]
    return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone


def require_fit(examples: Sequence[Example], lengths: Sequence[int], context: int | None) -> None:
    """Refuse examples longer than the model's context, rather than cut them."""
    too_long = [(e, n) for e, n in zip(examples, lengths, strict=True) if context and n > context]
    if too_long:
        example, length = too_long[0]
        others = f", and {len(too_long) - 1} more examples are too long" if too_long[1:] else ""
        raise PrismeError(
            f"{example.where}: {length} tokens do not fit the model's context of {context}{others}"
        )
