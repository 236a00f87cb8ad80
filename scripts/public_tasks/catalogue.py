"""Every task's builder, by the name of the task's folder."""

from collections.abc import Callable
from functools import partial

from . import (
    arith,
    babi,
    clutrr,
    equations,
    gsm8k,
    hotpot,
    pararules,
    polyai,
    proofwriter,
    prosqa,
    squad,
    stepgame,
    twowiki,
    variables,
)
from .sources import Sources
from .splits import Splits

BUILDERS: dict[str, Callable[[Sources], Splits]] = {
    "banking": polyai.build_banking,
    "restaurants": polyai.build_restaurants,
    "equations": equations.build,
    "gsm8k": gsm8k.build,
    "stepgame": stepgame.build_stepgame,
    "paths": stepgame.build_paths,
    "kinship": clutrr.build,
    **{name: partial(babi.build, task) for name, task in babi.TASKS.items()},
    "variables": variables.build,
    "arith": arith.build,
    "prosqa_fair": prosqa.build,
    "proofwriter_fair": proofwriter.build,
    "pararules_fair": pararules.build_crowd_worded,
    "pararules_fair_plain": pararules.build_templated,
    "pararules_unseen": pararules.build_with_unseen_dev,
    "squad": squad.build,
    "twowiki": twowiki.build,
    "hotpot": hotpot.build,
}
