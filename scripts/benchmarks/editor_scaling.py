"""The editor alone, at the 103M shape: its cost by context, and the gain from stopping early."""

from functools import partial

import torch
from harness import begin, interleaved
from torch import Tensor

from prisme_hf import Router
from prisme_hf.model.formats import make_editor
from prisme_hf.model.memory import Memory
from prisme_hf.model.settings import EditorSettings
from prisme_hf.model.stepping import Step, think_step
from prisme_hf.model.workspace import Workspace
from prisme_hf.scoring.latency import peak_bytes

HIDDEN, BATCH = 768, 64


class MostStopEarly(Router):
    def acts(self, workspace: Workspace) -> Tensor:
        return (workspace.index % 8 == 0) | (workspace.step == 0)


@torch.no_grad()
def main() -> None:
    settings = EditorSettings()
    settings.resolve(HIDDEN)
    head_rows = torch.randn(1000, HIDDEN)
    editor = make_editor(settings, head_rows)
    weights = sum(weight.nbytes for weight in editor.parameters())

    def remembered(batch: int, context: int) -> Memory:
        features = torch.randn(batch, context, editor.taps, HIDDEN)
        ids = torch.randint(len(head_rows), (batch, context))
        return editor.memorise(head_rows, ids, features, ids >= 0)

    def one_token(context: int) -> partial[object]:
        past = remembered(1, context)
        step = Step(past, head_rows, past.ids[:, :1], torch.randn(1, 1, editor.taps, HIDDEN))
        return partial(think_step, Router(editor, None), 8, step)

    def many_tokens(router: type[Router]) -> partial[object]:
        last = (torch.arange(BATCH), torch.full((BATCH,), 199), torch.randn(BATCH, HIDDEN))
        return partial(editor.think, remembered(BATCH, 200), *last, router(editor, None), 8)

    by_context = {f"context {context}": one_token(context) for context in (200, 2000)}
    for name, seconds in interleaved(by_context, 50).items():
        cache = sum(part.nbytes for part in vars(by_context[name].args[2].past).values())
        working = peak_bytes(by_context[name], editor) - weights
        print(
            f"{name}: {1000 * seconds:.2f} ms for 8 actions, "
            f"cache {cache / 1e6:.2f} MB, working memory {working / 1e6:.2f} MB"
        )
    full, early = interleaved(
        {r.__name__: many_tokens(r) for r in (Router, MostStopEarly)}, 10
    ).values()
    print(
        f"{BATCH} tokens: {1000 * full:.0f} ms if all take 8 actions, "
        f"{1000 * early:.0f} ms if 7 in 8 take one: {full / early:.1f}x"
    )


if __name__ == "__main__":
    begin()
    main()
