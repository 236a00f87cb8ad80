"""`--dry-run`: what a study will train, read and store, worked out with nothing downloaded."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config.study import StudyConfig
from ..methods.registry import Cost, check_systems, spec_of
from ..methods.sizing import TOKENS_PER_ITEM, planned_editor, planned_parameters
from ..report.rendering import Table
from ..terminal import duration
from ..training.states import gigabytes

BYTES_PER_ITEM = 200
# Sustained rates assumed for the estimates: planning figures, not measurements.
DEVICES = {"2 CPU cores": 6e10, "one H100": 3e14}
_SECONDS_PER_STEP = 0.03  # the overhead of calls, which dominates small models


class _Line(NamedTuple):
    stage: str
    name: str
    copies: int
    cost: Cost
    disk: float


def plan(config: StudyConfig) -> Table:
    check_systems(config)
    backbone = planned_parameters(config)
    lines = [_system_line(config, name, backbone) for name in config.systems]
    lines = sorted([*lines, _states_line(config, backbone)], key=lambda line: line.stage)
    data = config.suite.train_items * BYTES_PER_ITEM
    data += 2 * (config.corpus.max_tokens or 0) if config.corpus else 0
    lines.insert(0, _Line("data", "suite, corpus, tokenizer", 1, Cost(), data))
    rows = []
    for line in lines:
        counts = [f"{count:,}" if count else "" for count in line.cost[:3]]
        rows.append([line.stage, line.name, str(line.copies), *counts, *_totals([line])])
    tokens = sum(line.copies * line.cost.tokens for line in lines)
    rows.append(["all", "", "", "", "", f"{tokens:,}", *_totals(lines)])
    columns = ["stage", "system", "runs", "parameters", "steps", "tokens", "disk", *DEVICES]
    rates = " and ".join(f"{rate / 1e12:g} TFLOP/s" for rate in DEVICES.values())
    note = f"Then eval, bench and report. Times are estimates of training alone, at {rates}."
    if any(line.name == "lora-tuned" for line in lines):
        note += " lora-tuned is shown at its limit of epochs, and may end far sooner."
    if config.backbone.pretrained:
        note += " The pretrained backbone's size is taken from the shape given in the config."
    return Table(f"Plan of {config.name}", columns, rows, note, text_columns=2)


def _system_line(config: StudyConfig, name: str, backbone: int) -> _Line:
    spec = spec_of(name)
    cost = spec.cost(config)
    stage = "-".join(dict.fromkeys([spec.stages[0], spec.stages[-1]]))
    # On the run's own backbone, an adapter is saved with a copy of it.
    is_whole = config.backbone.pretrained or not 0 < cost.parameters < backbone
    disk = 4 * (cost.parameters if is_whole else backbone + cost.parameters)
    return _Line(stage, name, len(spec.seeds(config)) if spec.is_seeded else 1, cost, disk)


def planned_states(config: StudyConfig) -> tuple[int, float]:
    """The tokens whose states stages B to D read, and the gigabytes that those would take."""
    use = config.data
    recipe = config.adapter_training
    # The controller's items are withheld from the suite's training split.
    items = min(use.adapter_items + use.controller_items, config.suite.train_items)
    items += min(use.calibration_items, config.suite.calibration_items)
    windows = use.adapter_windows + use.controller_windows if recipe.text_rows else 0
    tokens = items * TOKENS_PER_ITEM + windows * recipe.text_length
    width = config.backbone.width
    return tokens, gigabytes(tokens, planned_editor(config, width).taps, width)


def _states_line(config: StudyConfig, backbone: int) -> _Line:
    tokens, size = planned_states(config)
    disk = 1e9 * min(config.states_cap_gb, size)
    return _Line("B", "stored states", 1, Cost(0, 0, tokens, 2 * backbone * tokens), disk)


def _totals(lines: Sequence[_Line]) -> list[str]:
    disk = sum(line.copies * line.disk for line in lines)
    operations = sum(line.copies * line.cost.operations for line in lines)
    overhead = _SECONDS_PER_STEP * sum(line.copies * line.cost.steps for line in lines)
    times = [duration(operations / rate + overhead) for rate in DEVICES.values()]
    return [f"{disk / 1e9:.2f} GB", *(time if operations else "" for time in times)]
