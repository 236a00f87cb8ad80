"""How long and how fast something trains, and on what mix of data."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Recipe(BaseModel):
    """Batch sizes are global: the same whatever the number of processes."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    steps: int = Field(1000, ge=1, le=10_000_000)
    batch_size: int = Field(64, ge=1, le=1_000_000)  # examples
    prompt_weight: float = Field(0, ge=0)  # of the prompts' mean loss, beside the answers'
    # For this share of the steps, a batch at budget k holds no item deeper than k.
    curriculum: float = Field(0, ge=0, le=1)
    text_rows: int = Field(0, ge=0, le=1_000_000)  # corpus windows in each batch
    text_length: int = Field(128, ge=2)
    text_weight: float = Field(1, ge=0)
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(1e-3, gt=0)
    warmup_steps: int = Field(100, ge=0)
    decay_share: float = Field(0.3, ge=0, le=1)
    weight_decay: float = Field(0, ge=0)
    micro_tokens: int = Field(8192, ge=1)  # per forward pass; the rest is accumulated
    checkpoint_seconds: float = Field(60, ge=0)

    def rate_at(self, step: int) -> float:
        """Linear warm-up, a plateau, and linear decay."""
        warmup = (step + 1) / max(1, min(self.warmup_steps, self.steps // 5))
        decay = (self.steps - step) / max(1, self.decay_share * self.steps)
        return self.learning_rate * min(1, warmup, decay)
