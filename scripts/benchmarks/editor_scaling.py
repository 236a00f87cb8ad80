"""The editor alone, at the 103M shape: its cost by context, and the gain from stopping early."""

from functools import partial

import torch
from shared import begin, interleaved
from torch import Tensor

from prisme_hf import Router
from prisme_hf.evaluation.latency import peak_bytes
from prisme_hf.model.editor import Editor
from prisme_hf.model.settings import EditorSettings
from prisme_hf.model.workspace import Workspace

HIDDEN = 768


class MostStopEarly(Router):
    def acts(self, workspace: Workspace) -> Tensor:
        return (workspace.index % 8 == 0) | (workspace.step == 0)


@torch.no_grad()
def main() -> None:
    settings = EditorSettings()
    settings.resolve(HIDDEN)
    editor = Editor(settings, torch.randn(1000, HIDDEN))
    weights = sum(weight.nbytes for weight in editor.parameters())

    def thinking(batch: int, context: int, router: type[Router]) -> partial[object]:
        hidden = torch.randn(batch, context, HIDDEN)
        memory = editor.memorise(hidden, hidden, torch.ones(batch, context, dtype=torch.bool))
        last = (torch.arange(batch), torch.full((batch,), context - 1), hidden[:, -1])
        return partial(editor.think, memory, *last, router(editor, None), 8)

    by_context = {f"context {context}": thinking(1, context, Router) for context in (200, 2000)}
    for name, seconds in interleaved(by_context, 50).items():
        cache = sum(part.nbytes for part in by_context[name].args[0])
        working = peak_bytes(by_context[name], editor) - weights
        print(
            f"{name}: {1000 * seconds:.2f} ms for 8 actions, "
            f"cache {cache / 1e6:.2f} MB, working memory {working / 1e6:.2f} MB"
        )
    full, early = interleaved(
        {r.__name__: thinking(256, 200, r) for r in (Router, MostStopEarly)}, 10
    ).values()
    print(
        f"256 tokens: {1000 * full:.0f} ms if all take 8 actions, "
        f"{1000 * early:.0f} ms if 7 in 8 take one: {full / early:.1f}x"
    )


if __name__ == "__main__":
    begin()
    main()
