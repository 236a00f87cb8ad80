"""What `performance.py` can measure. Each name is a module with `measure(options) -> Figures`."""

from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from prisme_hf.evaluation.statistics import median_interval, seed_interval

T = TypeVar("T")

ON_A_CPU = ("decoding", "prompts", "adapters", "llama_cpp", "llama_server", "restart", "soak")
ON_A_CPU += ("attention", "trainer", "corpus", "sharding")
ON_A_GPU = ("gpu_decoding", "gpu_fit", "gpu_compiled", "gpu_training")
NAMES = ON_A_CPU + ON_A_GPU

# By a row's label: its `value`, and perhaps `low` and `high`.
Figures = dict[str, dict[str, Any]]


class Options(NamedTuple):
    is_tiny: bool = False

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.is_tiny else full


def summary(turns: ArrayLike) -> dict[str, Any]:
    """The median and its 95 % interval. Under six turns have none, and get the mean's."""
    interval = median_interval(turns)
    if interval.low is None:
        interval = seed_interval(turns)
    figure = {"value": interval.mean, "low": interval.low, "high": interval.high}
    rounded = {name: round(value, 4) for name, value in figure.items() if value is not None}
    return rounded | {"turns": interval.count}
