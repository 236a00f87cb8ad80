"""The state of some tokens in the middle of thinking."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Workspace:
    """Every tensor's first dimension counts tokens."""

    step: int  # actions taken so far
    index: Tensor  # each token's place among those that started together
    row: Tensor  # where each token is in the memory
    column: Tensor
    position: Tensor  # each token's place in its own text
    hidden: Tensor  # h: [tokens, d]
    prepared: Tensor  # what the editor worked out before any action; today, the glance's h' - h
    context: Tensor  # [tokens, w]
    relevance: Tensor  # the log-odds that the editor was trained for such a token
    slots: Tensor  # Z, each a thought and then a code: [tokens, 16, size]
    total: Tensor  # sum(Z): [tokens, size]
    last_edit: Tensor  # the same
    marks: Tensor | None = None  # [tokens, columns, mark size], from the first action on

    def __len__(self) -> int:
        return len(self.index)

    def at(
        self,
        step: int,
        slots: Tensor,
        total: Tensor,
        last_edit: Tensor,
        marks: Tensor | None = None,
    ) -> "Workspace":
        """The same tokens at a later step."""
        return replace(self, step=step, slots=slots, total=total, last_edit=last_edit, marks=marks)

    def select(self, tokens: Tensor | slice) -> "Workspace":
        parts = ((name, value) for name, value in vars(self).items() if name != "step")
        return replace(self, **{name: value[tokens] for name, value in parts if value is not None})

    def split(self, size: int) -> list["Workspace"]:
        if len(self) <= size:
            return [self]
        return [self.select(slice(start, start + size)) for start in range(0, len(self), size)]
