"""How long and how fast something trains, and on what mix of data."""

import math
from typing import Literal

from pydantic import Field

from ..schema import Section


class Recipe(Section):
    """Batch sizes are global: the same whatever the number of processes."""

    steps: int = Field(1000, ge=1, le=10_000_000)
    batch_size: int = Field(64, ge=1, le=1_000_000)  # examples
    # So many batches are drawn together and regrouped by length, which saves padding.
    length_pool: int = Field(1, ge=1, le=1000)
    prompt_weight: float = Field(0, ge=0)  # of the prompts' mean loss, beside the answers'
    # For this share of the steps, a batch at budget k holds no item deeper than k.
    curriculum: float = Field(0, ge=0, le=1)
    # Or, over this share, batches come from the shortest quarter of the rows, then two, then three.
    short_first: float = Field(0, ge=0, le=1)
    text_rows: int = Field(0, ge=0, le=1_000_000)  # corpus windows in each batch
    text_length: int = Field(128, ge=2)
    text_weight: float = Field(1, ge=0)
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(1e-3, gt=0)
    warmup_steps: int = Field(100, ge=0)
    decay_share: float = Field(0.3, ge=0, le=1)
    weight_decay: float = Field(0, ge=0)
    # If not 0, the weights that are checked and kept are a moving average over so many steps.
    average_steps: int = Field(0, ge=0)
    # For editors alone: the share of features that a row loses; and how many tokens stand in for
    # the vocabulary that a step does not hold, if not 0.
    feature_dropout: float = Field(0, ge=0, lt=1)
    sampled_tokens: int = Field(0, ge=0)
    # For the marks alone, given checks: at most so many steps of drills come first; whether every
    # second batch is buried in prose; and whether its sentences then get asides.
    drill_steps: int = Field(0, ge=0, le=10_000_000)
    buries: bool = False
    rewords: bool = False
    points: bool = False  # whether answers that are spans get a pointer, given checks
    # Steps between checks on the validation rows. With 0 there are none, and no early stop.
    check_every: int = Field(0, ge=0)
    patience: int = Field(2, ge=1)  # checks in a row without progress, before the rate decays
    # For editors, if not 0: a plateau does not count as a stall. A part ends once it has its rows
    # by heart, and the last quarter of its steps added less than this to validation's exact match.
    least_gain: float = Field(0, ge=0, le=1)
    # For stories, if not 0: the backbone reads at most so many tokens of the training rows.
    state_tokens: int = Field(0, ge=0)
    glance_in_16_bits: bool = False  # on a CPU that is quicker so, whatever the backbone's dtype
    micro_tokens: int = Field(8192, ge=1)  # per forward pass; the rest is accumulated
    checkpoint_seconds: float = Field(60, ge=0)

    def rate_at(self, step: int, last_step: int) -> float:
        """Linear warm-up, a plateau, and linear decay to zero at `last_step`."""
        warmup = (step + 1) / max(1, min(self.warmup_steps, self.steps // 5))
        decay = (last_step - step) / max(1, self.decay_share * last_step)
        return self.learning_rate * min(1, warmup, decay)

    def end_of_decay_from(self, step: int) -> int:
        """The last step of a schedule whose plateau ends at `step`."""
        if step >= (1 - self.decay_share) * self.steps:
            return self.steps
        return math.ceil(step / (1 - self.decay_share))
