"""The state of some tokens in the middle of thinking."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Workspace:
    """Every tensor's first dimension counts tokens."""

    step: int  # actions taken so far
    index: Tensor  # each token's place among those that started together
    sequence: Tensor  # each token's index in the memory's batch
    cache_position: Tensor  # and its index along that sequence, padding included
    position: Tensor  # each token's place in its own text
    hidden: Tensor  # h: [tokens, d]
    prepared: Tensor  # the part of h' - h that needs no action: the glance's and the probe's
    context: Tensor  # u, the state after the glance: [tokens, width]
    relevance: Tensor  # the gate's logit: the log-odds that the token is one of the task's
    # Z: [tokens, 16, size], each laid out as the editor's `Reading`. They hold what each action
    # changed in the reading, and serve only to condition and to choose later actions.
    slots: Tensor
    total: Tensor  # [tokens, size]: the latest reading, from which h' is made. Written sum(Z)
    last_edit: Tensor  # what the last action added to it: [tokens, size]
    marks: Tensor | None = None  # [tokens, marked, mark size], from the first action on
    # Where answers are labels, the edges of their trie that may come next: [tokens, edges].
    next_edges: Tensor | None = None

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
