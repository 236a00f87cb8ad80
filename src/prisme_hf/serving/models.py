"""The models that a server offers: each adapter under its own name, and their one backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..data.prompting import Prompting
from ..errors import PrismeError
from ..inference.decoding import Generation
from ..inference.engine import Batch
from ..inference.loading import (
    Fast,
    base_of,
    is_adapter,
    is_prisme_adapter,
    load_system,
    load_words,
    resolve_name,
)
from ..inference.system import NO_DIAL, Dial, System
from ..inference.texts import Thinking

BACKBONE = "backbone"  # its name, where a whole checkpoint holds it


class Served(NamedTuple):
    system: System
    dial: Dial  # for a request that sets none


def load_models(
    names: Sequence[str],
    dtype: str | None,
    router: str | None,
    budget: int | None,
    fast: Fast = False,
    open_answers: bool = False,
) -> dict[str, Served]:
    """In the order given, and then the backbone."""
    sources = {name: resolve_name(name) for name in names}
    if len(sources) > 1:
        _require_one_backbone(sources, dtype)
    first, *others = sources
    systems = {first: load_system(sources[first], dtype)}
    backbone = systems[first].backbone
    for name in others:
        try:
            systems[name] = load_system(sources[name], backbone=backbone)
        except ValueError as error:
            raise PrismeError(f"{name} cannot be served beside {first}: {error}") from None
    if open_answers:
        systems = {
            name: replace(system, prompting=system.prompting.with_open_answers())
            for name, system in systems.items()
        }
    served = {name: Served(system, system.dial(router, budget)) for name, system in systems.items()}
    if systems[first].thinks:
        name, bare = _backbone_of(sources[first], systems[first])
        served.setdefault(name, Served(bare, NO_DIAL))
    if fast:  # the first one's backbone answers for all
        served[first] = served[first]._replace(system=systems[first].on_fast_path(fast == "int8"))
    return served


def warm_up(models: Mapping[str, Served]) -> None:
    """Trace or open the editors' graphs now, so that no client waits for that."""
    backbone = next(iter(models.values())).system.backbone
    for system, dial in models.values():
        if system.thinks:
            thinking = Thinking(system.editor, dial.router, 1)
            Batch(backbone, [Generation([0, 0], thinking, 1, ())])


def _require_one_backbone(sources: dict[str, str], dtype: str | None) -> None:
    for name, source in sources.items():
        if not is_prisme_adapter(source):
            raise PrismeError(
                f"{name} is not a PRISME adapter, and only those can share a server; "
                "their backbone is served without being named"
            )
    saved = {load_words(source)[1].dtype: name for name, source in sources.items()}
    if len(saved) > 1 and not dtype:
        each = ", ".join(f"{name} on {kind or 'the default'}" for kind, name in saved.items())
        raise PrismeError(f"the adapters were trained on different dtypes ({each}); pass --dtype")


def _backbone_of(source: str, system: System) -> tuple[str, System]:
    """It is prompted in its own way, and not in its adapter's."""
    if is_adapter(source):
        return base_of(source), System(system.backbone, *load_words(base_of(source)))
    prompting = Prompting.for_tokenizer(system.tokenizer)
    return BACKBONE, System(system.backbone, system.tokenizer, prompting)
