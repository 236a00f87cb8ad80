"""A trained adapter's own controller on the suite's prompts, timed as the study times it."""

from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.loading import load_system
from prisme_hf.scoring.system import NO_DIAL
from prisme_hf.tasks.suite.generate import generate_split
from prisme_hf.tasks.suite.splits import SuiteSpec

from . import Figures, Options, summary
from .subjects import CONTROLLER
from .turns import BARE

TOKENS = 3  # at most


def measure(options: Options) -> Figures:
    system = load_system(options.adapter, "float32")
    spec = SuiteSpec(train_items=1, calibration_items=1, regime_items=options.size(100, 5))
    prompts = [item["prompt"] for item in generate_split(spec, "dev_iid").items]
    ids = system.prompting.encode_prompts(system.tokenizer, prompts)
    contenders = [
        Contender(BARE, NO_DIAL, "stock", system.backbone),
        Contender("prisme", CONTROLLER, "stock", system.model),
    ]
    bare, ours = time_decoding(contenders, ids, TOKENS, system.prompting.stop_token_ids)
    if not ours["mean_actions"]:
        raise SystemExit(f"{options.adapter} took no action; was it trained on the suite?")
    ratios = [a / b for a, b in zip(ours["item_ms"], bare["item_ms"], strict=True)]
    return {
        f"the controller on {system.backbone.name_or_path}": summary(ratios, at_most=1.08),
        "its actions for a token": summary([ours["mean_actions"]]),
    }
