"""The data stage, and the rows that each later stage is handed."""

from functools import cached_property

import numpy as np
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..data import corpus
from ..data.examples import Example
from ..data.prompting import Prompting, require_fit
from ..data.rows import Indices, TokenRows
from ..data.suite import folder as suite
from ..data.suite.generate import Item
from ..data.tokenizer import train_tokenizer
from ..errors import PrismeError
from ..evaluation.system import load_tokenizer, resolve_name
from ..protocol.seal import Protocol
from ..storage import exclusive, replacing
from ..training.recipe import Recipe
from ..training.stream import Material
from .folder import WAIT_SECONDS, Run


def has_data(run: Run) -> bool:
    last = run.corpus / corpus.MANIFEST if run.config.corpus else run.tokenizer
    return (run.suite / suite.MANIFEST).exists() and last.exists()


def build_data(run: Run) -> None:
    """All that needs a network: the suite, the corpus, the tokenizer and a pretrained backbone."""
    config, pretrained = run.config, run.config.backbone.pretrained
    with exclusive(run.folder / "data", WAIT_SECONDS):
        if has_data(run):
            return
        if pretrained:  # into the Hub's cache, where offline nodes find it
            AutoModelForCausalLM.from_pretrained(resolve_name(pretrained))
        if not (run.suite / suite.MANIFEST).exists():
            suite.write_suite(run.suite, config.suite)
        texts = [
            i["prompt"] + i["answer"]
            for i in suite.read_split(run.suite, "train")[: config.data.tokenizer_items]
        ]
        if config.corpus:
            corpus.build_corpus(
                run.corpus, config.corpus, pretrained or config.backbone.vocab_size, texts
            )
            return
        tokenizer = (
            load_tokenizer(pretrained)
            if pretrained
            else train_tokenizer(texts, config.backbone.vocab_size)
        )
        with replacing(run.tokenizer) as scratch:
            tokenizer.save_pretrained(scratch)


class Inputs:
    """A run's data, read and tokenised when first wanted."""

    def __init__(self, run: Run) -> None:
        if not has_data(run):
            raise PrismeError(
                f"{run.folder} has no data yet; run the same command with `--stage data` first, "
                "on a machine with a network"
            )
        self.run, self.config, self.use = run, run.config, run.config.data

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.run.tokenizer)

    @cached_property
    def prompting(self) -> Prompting:
        stops = Prompting.for_tokenizer(self.tokenizer, chat=False).stop_token_ids
        pattern = "first-word" if self.config.backbone.pretrained else None
        return Prompting(False, stops, self.config.evaluation.max_new_tokens, pattern)

    def items(self, split: str, protocol: Protocol | None = None) -> list[Item]:
        """A split, less the families that this study leaves out."""
        items = suite.read_split(self.run.suite, split, protocol)
        return [item for item in items if item["family"] in (*self.use.families, "compose")]

    def backbone_material(self) -> Material:
        rows, depths, _ = self._train
        count = self.use.backbone_items
        return Material(rows[:count], depths[:count], self._text(self.config.backbone_training))

    def adapter_material(self) -> Material:
        rows, depths, _ = self._train
        count, text = self.use.adapter_items, self._adapter_text
        used = text and text[: -self.use.controller_windows][: self.use.adapter_windows]
        return Material(rows[:count], depths[:count], used)

    def controller_material(self) -> Material:
        text = self._adapter_text
        return Material(self._train[2], None, text and text[-self.use.controller_windows :])

    @cached_property
    def calibration(self) -> tuple[list[Example], TokenRows]:
        items = self.items("calibration")[: self.use.calibration_items]
        return [Example.from_item(item) for item in items], self._encode(items)

    def held_out_text(self, part: str, protocol: Protocol | None = None) -> TokenRows:
        ids = corpus.open_part(self.run.corpus, part, protocol)
        windows = TokenRows.windows(ids, self.config.adapter_training.text_length)
        if not len(windows):
            raise PrismeError(f"the corpus is too small: {part}.bin has only {len(ids)} tokens")
        return windows[: self.config.evaluation.text_windows]

    @cached_property
    def _train(self) -> tuple[TokenRows, Indices, TokenRows]:
        """(rows for stages A and B, their depths, rows withheld for stage C)."""
        items, withheld = self.items("train"), self.use.controller_items
        if withheld >= len(items):
            raise PrismeError(
                f"data.controller_items must be less than the {len(items)} training items"
            )
        from_scratch = 0 if self.config.backbone.pretrained else self.use.backbone_items
        used = items[:-withheld][: max(from_scratch, self.use.adapter_items)]
        return (
            self._encode(used),
            np.array([i["depth"] for i in used]),
            self._encode(items[-withheld:]),
        )

    @cached_property
    def _adapter_text(self) -> TokenRows | None:
        text = self._text(self.config.adapter_training, self.use.scored_per_window)
        if text is not None and len(text) <= self.use.controller_windows:
            raise PrismeError(f"data.controller_windows must be less than the corpus's {len(text)}")
        return text and text[np.random.default_rng(0).permutation(len(text))]

    def _text(self, recipe: Recipe, scored: int | None = None) -> TokenRows | None:
        if not recipe.text_rows:
            return None
        return TokenRows.windows(
            corpus.open_part(self.run.corpus, "train"), recipe.text_length, scored
        )

    def _encode(self, items: list[Item]) -> TokenRows:
        examples = [Example.from_item(item) for item in items]
        rows = self.prompting.encode(self.tokenizer, examples)
        if not self.config.backbone.pretrained:
            require_fit(examples, rows.lengths.tolist(), self.config.backbone.context)
        return rows
