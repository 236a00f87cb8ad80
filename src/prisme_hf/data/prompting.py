"""How examples become tokens, and generations become answers. Saved with what was trained."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..errors import PrismeError
from ..storage import read_json, write_json
from .chat import (
    TOKEN_BREAK,
    answer_marker,
    chat_answer,
    chat_prompt,
    dated,
    end_of_turn,
    script_prompt,
    with_special_tokens_as_text,
)
from .columns import Columns, Layout
from .examples import Example, Messages, as_new_word, canonical
from .patterns import compile_pattern
from .rows import TokenRows, common_prefix

FILE = "prompting.json"
ONE_LINE = "first-line"  # the answer pattern, where no answer has a second
_WORKED_SOLUTIONS = ("####", "gsm8k", "boxed", "\\boxed{}")
_GROUPED_NUMBER = re.compile(r"[-+]?\$?\d{1,3}(,\d{3})+(\.\d+)?")
_ENCODE_ROWS = 10_000
_SEPARATOR = "\nAnswer:"
_ENDS_IN_A_SIGN = re.compile(r"[:\uff1a=>\u2192]\s*\Z")
_NEARLY_ALL = 0.9


def separator_for(prompts: Sequence[str]) -> str:
    """Nothing if the prompts already end in a cue: a sign such as a colon, or the same word.

    Without one, a model takes a text's last character, such as its full stop, for the cue.
    """
    cued = sum(bool(_ENDS_IN_A_SIGN.search(prompt)) for prompt in prompts)
    last_words = Counter(prompt.split()[-1] for prompt in prompts)
    alike = max(last_words.values(), default=0)
    return "" if max(cued, alike) >= _NEARLY_ALL * len(prompts) else _SEPARATOR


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
    separator: str = ""  # follows a plain prompt, where those in training ended in no cue
    labels: tuple[str, ...] = ()  # every answer, as it was trained, if they form a closed set
    prompt_column: str | None = None  # of the training data
    answer_column: str | None = None
    dtype: str | None = None  # of the backbone in training, such as int4; None is the device's own
    date: str | None = None  # what a chat template is told in place of today's
    context_column: str | None = None  # of the training data, whose text went before the prompt
    spans: bool = False  # every answer is a span of its prompt, or one of `other_answers`
    other_answers: tuple[str, ...] = ()  # as they were trained, such as yes and no
    # The slope and the intercept that calibrate the logit of an answer's probability.
    scaling: tuple[float, float] | None = None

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
        stored |= {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
        return cls(**stored)

    def columns(self, given: Columns) -> Columns:
        """How to read a file for this model: as the user says, and otherwise as in training."""
        has_two = self.prompt_column or self.prompt_template  # unlike a conversation
        is_known = has_two or self.answer_column == "text"
        trained = Layout(self.prompt_column, self.answer_column) if is_known else None
        template = given.template or (None if given.prompt else self.prompt_template)
        reads_passages = bool(self.context_column) or not self.prompt_column
        return replace(given, template=template, trained=trained, reads_passages=reads_passages)

    def with_open_answers(self) -> "Prompting":
        """Held neither to labels nor to spans, for which the probabilities were calibrated."""
        if not (self.labels or self.spans):
            return self
        return replace(self, labels=(), spans=False, other_answers=(), scaling=None)

    def separated(self, example: Example) -> Example:
        """A plain prompt that ends in the separator, once, and the answer that follows that."""
        if not (self.separator and example.prompt and isinstance(example.prompt, str)):
            return example
        text = example.prompt.rstrip().removesuffix(self.separator.rstrip())
        answer = example.answer.lstrip()
        answer = answer if self.separator[-1].isspace() else as_new_word(answer)
        return replace(example, prompt=text + self.separator, answer=answer)

    def encode_prompts(
        self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str | Messages]
    ) -> list[list[int]]:
        return self._encode_prompts(tokenizer, [Example("", p, "", "the prompt") for p in prompts])

    def encode_asked(self, tokenizer: PreTrainedTokenizerBase, example: Example) -> list[int]:
        return self._encode_prompts(tokenizer, [example])[0]

    def encode(self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]) -> TokenRows:
        """Prompts get the very tokens they will have at generation; answers follow, then stop."""
        pairs = []
        stop = self.stop_token_ids[0]
        spellings = {canonical(label): label for label in self.labels}
        for start in range(0, len(examples), _ENCODE_ROWS):
            chunk = self._prepared(tokenizer, examples[start : start + _ENCODE_ROWS])
            if spellings:  # a label is trained in one spelling, the one that decoding allows
                chunk = [_respelled(example, spellings) for example in chunk]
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

    def encode_answers(
        self, tokenizer: PreTrainedTokenizerBase, answers: Sequence[str]
    ) -> list[list[int]]:
        """The tokens that each has after any prompt, the stop token included."""
        examples = [Example("", "?", answer, "the labels") for answer in answers]
        return self.encode(tokenizer, examples).answers()

    def opening(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """What a chat template writes before every answer, such as an empty thought."""
        return common_prefix(self.encode_answers(tokenizer, "ab")) if self.answer_marker else []

    def answer_proper(self, text: str) -> str:
        return text.rpartition(self.answer_marker)[2] if self.answer_marker else text

    def final_answer(self, text: str) -> str | None:
        """What exact match compares: the pattern's last match (None without one), or all of it."""
        text = self.answer_proper(text)
        if self.answer_pattern is None:
            return canonical(text)
        matches = list(compile_pattern(self.answer_pattern).finditer(text))
        return self._as_compared(matches[-1][matches[-1].lastindex or 0]) if matches else None

    def reference(self, example: Example, prediction: str | None = None) -> str | None:
        """The accepted final answer that `prediction` is, or else the first.

        A bare answer stands for itself. A turn that only calls tools has none, and only a loss.
        """
        answers = (example.answer, *example.also_accepted)
        finals = [self.final_answer(answer) or self._as_compared(answer) for answer in answers]
        return (prediction if prediction in finals else finals[0]) or None

    def _as_compared(self, final: str) -> str:
        """In a worked solution, 4,200 is 4200."""
        final = canonical(final)
        is_number = self.answer_pattern in _WORKED_SOLUTIONS and _GROUPED_NUMBER.fullmatch(final)
        return final.replace(",", "") if is_number else final

    def _encode_prompts(
        self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]
    ) -> list[list[int]]:
        examples = self._prepared(tokenizer, examples)
        return self._tokenise(tokenizer, examples, [self._prompt(tokenizer, e) for e in examples])

    def _prepared(
        self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]
    ) -> list[Example]:
        """In the form that this model reads: turns, or plain text."""
        stops = self.stop_token_ids
        if self.chat or self.script:
            if self.chat and self.date:
                examples = [dated(tokenizer, example, self.date) for example in examples]
            examples = [replace(e, prompt=e.turns()) if e.prompt else e for e in examples]
            return with_special_tokens_as_text(tokenizer, examples, stops)
        examples = [_lone_message_as_text(example) for example in examples]
        examples = with_special_tokens_as_text(tokenizer, examples, stops, self.prompt_template)
        return [self.separated(example) for example in examples]

    def _is_chat(self, example: Example) -> bool:
        return self.chat and bool(example.prompt)

    def _prompt(self, tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
        return chat_prompt(tokenizer, example) if self._is_chat(example) else script_prompt(example)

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
        pieces = [text.split(TOKEN_BREAK) for text in texts]
        ids: dict[int, list[int]] = {}
        for is_chat in (True, False):
            if own := [
                n for n, example in enumerate(examples) if self._is_chat(example) == is_chat
            ]:
                # Callers check lengths, and say more than the tokenizer's warning would.
                options = {"add_special_tokens": not is_chat, "verbose": False}
                ids |= zip(
                    own, tokenizer([pieces[n][0] for n in own], **options).input_ids, strict=True
                )
        for number, (_, *others) in enumerate(pieces):
            ids[number] += [token for other in others for token in _encode_apart(tokenizer, other)]
        return [ids[number] for number in range(len(texts))]


def _respelled(example: Example, spellings: dict[str, str]) -> Example:
    written = example.answer.strip()
    label = spellings.get(canonical(written), written).strip()
    return replace(example, answer=example.answer.replace(written, label))


def _lone_message_as_text(example: Example) -> Example:
    """To a model trained on plain prompts, a conversation of one message is such a prompt."""
    if isinstance(example.prompt, str) or [turn["role"] for turn in example.prompt] != ["user"]:
        return example
    text = example.prompt[0]["content"]
    answer = example.answer if text[-1:].isspace() else as_new_word(example.answer)
    return replace(example, prompt=text, answer=answer)


def _encode_apart(tokenizer: PreTrainedTokenizerBase, answer: str) -> list[int]:
    """The answer's own tokens, without the space that some tokenizers put before a new text."""
    anchor, joined, alone = tokenizer(["\n", f"\n{answer}", answer], add_special_tokens=False)[
        "input_ids"
    ]
    return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone


def require_within_context(
    examples: Sequence[Example], lengths: Sequence[int], context: int | None
) -> None:
    """Refuse examples longer than the model's context, rather than cut them."""
    too_long = [(e, n) for e, n in zip(examples, lengths, strict=True) if context and n > context]
    if too_long:
        example, length = too_long[0]
        others = f", and {len(too_long) - 1} more examples are too long" if too_long[1:] else ""
        raise PrismeError(
            f"{example.where}: {length} tokens do not fit the model's context of {context}{others}"
        )
