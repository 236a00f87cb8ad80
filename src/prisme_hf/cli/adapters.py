"""Commands that make or share an adapter: fit, calibrate, publish."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..api import fit as api
from ..errors import PrismeError
from .checks import require_examples, require_known, require_model, require_sources
from .flags import with_flags_of_fit
from .shared import (
    Column,
    Encoding,
    Plugins,
    PromptTemplate,
    ProtocolFolder,
    show,
)


@with_flags_of_fit
def fit(plugin: Plugins = None, **flags: Any) -> None:
    """Train an adapter on your model and data, and score it on held-out rows.

    Called again on the same --out, it keeps every setting that is left out.
    """
    out = flags["out"]
    splits = _named_splits(flags["eval_data"] or [])
    require_known(flags | {"plugin": plugin})
    require_sources(flags["data"], *splits.values())
    if not (flags["init_from"] or out.exists()):  # which would bring columns of their own
        require_examples(flags["data"], flags)
    from ..methods.registry import load_plugins

    load_plugins(plugin or ())
    flags |= {"eval_data": splits or None}
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    result = api.fit(given.pop("model", None), **given)
    show(result, f"The adapter is in {result.adapter}. Share only that: the rest holds your rows.")
    show(f"More scores, and wrong answers: {out / 'report.html'}")
    show(f"Next: prisme predict {shlex.quote(str(out))} --data PROMPTS.jsonl --out ANSWERS.jsonl")


def _named_splits(sources: list[str]) -> dict[str, str]:
    from ..tasks.partition import HELD_OUT

    names = [HELD_OUT, *(re.sub(r"\W+", "_", Path(source).stem) for source in sources[1:])]
    if len(set(names)) < len(names):
        raise PrismeError(
            "further splits are named after their files, so give those different names"
        )
    return dict(zip(names, sources, strict=False))


def calibrate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model or an adapter; it is changed.")],
    data: Annotated[str, Option(help="Examples that the editor was not trained on.")],
    steps: Annotated[int, Option(help="Of the controller's training.")] = 600,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
    encoding: Encoding = None,
) -> None:
    """Give an editor from another trainer its controller and thresholds."""
    require_model(str(folder))
    require_sources(data)
    from ..api.calibrate import calibrate as run_stages
    from ..data.columns import Columns

    columns = Columns(prompt_column, answer_column, prompt_template, encoding=encoding)
    chosen, earlier = run_stages(folder, data, columns, steps)
    value = chosen["value"]
    show(
        f"Saved in {folder}. On the calibration rows, the controller takes "
        f"{value['mean_actions']:.1f} actions a token, for {value['exact_match']:.1%} exact match.",
        f"The model as it was before is in {earlier}.",
        f"Next: prisme eval {shlex.quote(str(folder))} --eval-data HELD_OUT.jsonl",
    )


def publish(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model, an adapter or a suite.")],
    repo: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hub.")],
    private: Annotated[bool, Option("--private")] = False,
    base_model: Annotated[
        str | None, Option(help="The Hub name of a backbone loaded from a folder.")
    ] = None,
    licence: Annotated[
        str | None, Option("--licence", "--license", help="A Hub identifier, such as mit.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write the files to --out instead.")] = False,
    out: Path | None = None,
    protocol: ProtocolFolder = None,
) -> None:
    """Publish to the Hugging Face Hub, with a card."""
    if dry_run != bool(out):
        raise PrismeError("--dry-run and --out go together")
    from ..hub.publish import push_to_hub

    show(
        push_to_hub(
            folder,
            repo,
            private=private,
            base_model=base_model,
            licence=licence,
            protocol=protocol,
            dry_run=out,
        )
    )
    if dry_run:
        show("Next: look through those files, then repeat this without --dry-run and --out")
