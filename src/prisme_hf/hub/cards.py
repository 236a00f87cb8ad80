"""Model and dataset cards, from the templates in hub_cards/. A figure not measured is left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import DatasetCardData, EvalResult, ModelCardData
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from ..data.prompting import Prompting
from ..resources import bundled
from ..runs.card import example_prompt
from ..suite.builder import dataset_split
from ..terminal import printable


def model_card(
    repo_id: str,
    is_adapter: bool,
    base_model: str | None,
    licence: str | None,
    training: Mapping[str, Any],
    scores: Mapping[str, Any],
    prompting: Prompting | None = None,
) -> str:
    rows = [row for row in scores.get("rows", ()) if row.get("exact_match") is not None]
    results = [
        EvalResult(
            task_type="text-generation",
            dataset_type=re.sub(r"\W+", "-", scores["dataset"].lower()),
            dataset_name=scores["dataset"],
            dataset_split=row["split"],
            metric_type="exact_match",
            metric_name=f"Exact match ({row['router']} router, budget {row['budget']})",
            metric_value=round(row["exact_match"], 4),
        )
        for row in rows
        if row["router"] in ("uniform", "value")
    ]
    corpus = training.get("data", {}).get("corpus")
    metadata = ModelCardData(
        model_name=repo_id.rpartition("/")[2],
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["prisme", "adaptive-computation"],
        license=licence,
        base_model=base_model,
        datasets=[corpus["source"]] if corpus and "/" in corpus["source"] else None,
        eval_results=results or None,
    )
    return _render(
        "model.md",
        metadata,
        repo_id=repo_id,
        is_adapter=is_adapter,
        base_model=base_model,
        licence=licence,
        training=training,
        corpus=corpus,
        dataset=scores.get("dataset"),
        rows=[row for row in rows if row["router"] in ("none", "uniform", "value")],
        prompt=example_prompt(prompting or Prompting()),
    )


def suite_card(repo_id: str, manifest: Mapping[str, Any], published: Sequence[str]) -> str:
    configs = [
        {
            "config_name": name,
            "data_files": [{"split": dataset_split(name), "path": f"data/{name}.parquet"}],
            **({"default": True} if name == "dev_iid" else {}),
        }
        for name in published
    ]
    metadata = DatasetCardData(
        pretty_name="PRISME suite",
        license="apache-2.0",
        language=["en"],
        task_categories=["text-generation"],
        tags=["prisme", "synthetic", "reasoning"],
        configs=configs,
    )
    return _render("suite.md", metadata, repo_id=repo_id, manifest=manifest, published=published)


def _as_text(value: object) -> str:
    return re.sub(r"([\\`*\[\]<>|&#])", r"\\\1", printable(" ".join(str(value).split())))


def _render(template: str, metadata: ModelCardData | DatasetCardData, **values: Any) -> str:
    return f"---\n{metadata.to_yaml()}\n---\n\n{_template(template).render(**values)}"


def _template(name: str) -> Template:
    environment = Environment(
        loader=FileSystemLoader(bundled("hub_cards")),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _as_text
    return environment.get_template(name)
