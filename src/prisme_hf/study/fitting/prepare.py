"""A user's examples made ready for training: tokenised and checked, with no model loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ...data.examples import Example
from ...data.prompting import Prompting, require_fit
from ...data.rows import TokenRows
from ...errors import PrismeError
from ...storage import sha256_json
from ...terminal import say

_FEWEST_FOR_A_PART = 200


@dataclass(frozen=True)
class Prepared:
    """Keyed by part: training, controller, calibration and held-out."""

    examples: dict[str, list[Example]]
    rows: dict[str, TokenRows]
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting

    def digest(self) -> str:
        return sha256_json([rows.digest() for rows in self.rows.values()])

    def require_fit(self, context: int | None) -> None:
        everything = [example for part in self.examples.values() for example in part]
        require_fit(
            everything, [int(n) for rows in self.rows.values() for n in rows.lengths], context
        )

    def within_reach(self, draws: int) -> "Prepared":
        """Without the rows that training would never get to, whose states would be wasted."""
        if draws < len(self.rows["training"]):
            say(f"these steps reach {draws:,} of {len(self.rows['training']):,} training examples")
        small = max(_FEWEST_FOR_A_PART, draws // 4)
        counts = {"training": draws, "controller": small, "calibration": small, "held-out": None}
        examples = {part: group[: counts[part]] for part, group in self.examples.items()}
        rows = {part: group[: counts[part]] for part, group in self.rows.items()}
        return replace(self, examples=examples, rows=rows)

    def describe(self) -> str:
        ids, cut = self.rows["training"].row(0).tolist(), self.rows["training"].prompt_lengths[0]
        return (
            ", ".join(f"{len(group):,} {part}" for part, group in self.examples.items())
            + " examples. One as the model sees it, with the loss on what is in [[ ]]:\n"
            + f"{self.tokenizer.decode(ids[:cut])}[[{self.tokenizer.decode(ids[cut:])}]]"
        )


def prepare(
    parts: dict[str, list[Example]],
    tokenizer: PreTrainedTokenizerBase,
    chat: bool | None,
    answer_pattern: str | None,
    max_new_tokens: int | None,
) -> Prepared:
    prompting = Prompting.for_tokenizer(tokenizer, chat)
    rows = {part: prompting.encode(tokenizer, group) for part, group in parts.items()}
    longest = max(int(group.answer_lengths.max()) for group in rows.values())
    one_line = not any("\n" in e.answer.strip() for group in parts.values() for e in group)
    prompting = replace(
        prompting,
        max_new_tokens=max_new_tokens or longest + max(2, longest // 4),
        # The frozen model was never taught to stop, and is not marked down for going on.
        answer_pattern=answer_pattern or ("first-line" if one_line else None),
    )
    if answer_pattern:
        _require_final_answers(prompting, parts["held-out"])
    return Prepared(parts, rows, tokenizer, prompting)


def _require_final_answers(prompting: Prompting, examples: Sequence[Example]) -> None:
    for example in examples:
        if prompting.final_answer(example.answer) is None and len(example.answer.split()) > 1:
            raise PrismeError(
                f"{example.where}: the answer pattern {prompting.answer_pattern!r} finds nothing"
            )
