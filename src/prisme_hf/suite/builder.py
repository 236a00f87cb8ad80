"""The suite as a `datasets` builder, with one config per split."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import datasets

from ..errors import unknown
from ..protocol.seal import Protocol
from ..storage import sha256_file, sha256_json
from .generate import Item, generate_split
from .splits import SPLIT_NAMES, SuiteSpec, is_test

FEATURES = datasets.Features(
    {
        name: datasets.Value("int32" if kind is int else "string")
        for name, kind in Item.__annotations__.items()
    }
)


def dataset_split(name: str) -> str:
    """The conventional `datasets` split inside a config."""
    return "train" if name == "train" else "test" if is_test(name) else "validation"


@dataclass
class SuiteConfig(datasets.BuilderConfig):
    fingerprint: str = ""


class SuiteBuilder(datasets.GeneratorBasedBuilder):
    """`SuiteBuilder(config_name="dev_iid")`. Other keywords may set sizes and seeds."""

    VERSION = datasets.Version("1.0.0")
    BUILDER_CONFIG_CLASS = SuiteConfig
    BUILDER_CONFIGS: ClassVar = [SuiteConfig(name=name) for name in SPLIT_NAMES]

    def __init__(
        self,
        config_name: str = "dev_iid",
        protocol: str | os.PathLike[str] | Protocol | None = None,
        **kwargs: Any,
    ) -> None:
        if config_name not in SPLIT_NAMES:
            raise unknown("split", config_name, SPLIT_NAMES)
        self.spec = SuiteSpec(
            **{key: kwargs.pop(key) for key in SuiteSpec.model_fields if key in kwargs}
        )
        if is_test(config_name):
            # Here rather than in generation, which rows cached earlier would skip.
            seal = protocol if isinstance(protocol, Protocol) else Protocol(protocol)
            seal.require_unsealed(config_name)
            seal.authorise(config_name, generate_split(self.spec, config_name).summary["sha256"])
        # The cache of `datasets` ignores changes of code, so the code goes into its key.
        sources = [sha256_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        fingerprint = sha256_json([self.spec.model_dump(), sources])
        super().__init__(config_name=config_name, fingerprint=fingerprint, **kwargs)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo("The PRISME suite, v1", features=FEATURES, license="Apache-2.0")

    def _split_generators(self, dl_manager: object) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(dataset_split(self.config.name))]

    def _generate_examples(self) -> Iterator[tuple[int, Item]]:
        yield from enumerate(generate_split(self.spec, self.config.name).items)


def load_suite(
    split: str, *, protocol: str | os.PathLike[str] | Protocol | None = None, **kwargs: Any
) -> datasets.Dataset:
    """One split, with columns id, family, template, depth, prompt and answer.

    `test_*` needs an unsealed `protocol` folder. Other keywords go to `SuiteBuilder`.
    """
    builder = SuiteBuilder(split, protocol, **kwargs)
    builder.download_and_prepare()
    return builder.as_dataset(dataset_split(split))
