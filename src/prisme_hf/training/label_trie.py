"""Building a `TrieProbe` for a set of labels: its trie, and the directions that spell them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.probe import LEAST_CHANCE, TrieProbe
from ..model.reader import ridged, sample_of_head

Label = Sequence[int]  # its tokens, the stop token included

# Where a node has too many children for each to get an exact direction, every vote also moves its
# siblings' logits. There only the likely children vote, and their votes count double.
_CROWDED_FLOOR = 1e-2
# Between two logits. A wider one leaves the rows that are less clear-cut to the new labels.
_IMPLIED_MARGIN = 2


@torch.no_grad()
def prepare_probe(
    model: PrismeForCausalLM,
    labels: Sequence[Label],
    earlier: Sequence[Label],
    are_copied: bool = False,
) -> None:
    """Give the editor a probe for `labels`, which keeps what it knew of the `earlier` ones.

    If they `are_copied` from the prompts, new marks point at them and get no head for labels,
    with which they would learn a few long rows by heart.
    """
    editor = model.editor
    old = editor.probe if editor.settings.label_count else None
    old_head = editor.marks.classify
    ordered = sorted(set(map(tuple, labels)))
    nodes = _nodes(ordered)
    has_head = old_head is not None or not are_copied
    editor.expect_labels(len(ordered), sum(map(len, nodes.values())), has_head)
    if not isinstance(probe := editor.probe, TrieProbe):
        return
    _fill_trie(probe, nodes, head_weight_of(model.backbone))
    known = sorted(set(map(tuple, earlier)))
    if old is not None and len(known) == len(old.bias) and set(known) <= set(ordered):
        rows = [ordered.index(label) for label in known]
        probe.weight[rows] = old.weight.to(probe.weight)
        probe.bias[rows] = old.bias.to(probe.bias)
        means = (
            old.class_means if isinstance(old, TrieProbe) else _implied_means(old.weight, old.bias)
        )
        probe.class_means[rows] = means.to(probe.class_means)
        probe.turn.copy_(old.turn)
        if old_head and (head := editor.marks.classify):
            head.weight[rows] = old_head.weight.to(head.weight)
            head.bias[rows] = old_head.bias.to(head.bias)


def label_numbers(probe: TrieProbe, answers: Sequence[Label]) -> list[int]:
    """The place of each answer among the probe's labels; -1 for one that is none of them."""
    multipliers = probe.multipliers.tolist()
    numbers = {}
    for depth, key, (first, end) in zip(
        probe.depths.tolist(), probe.keys.tolist(), probe.ranges.tolist(), strict=True
    ):
        if end - first == 1:  # edges are in the order of their depth, so a label's last one stays
            numbers[first] = (depth, key)
    by_ending = {ending: number for number, ending in numbers.items()}
    return [by_ending.get((len(a) - 1, _key(a[:-1], multipliers)), -1) for a in answers]


def _nodes(ordered: Sequence[tuple[int, ...]]) -> dict[tuple[int, ...], dict[int, list[int]]]:
    """For each start of a label, the shortest first: each token that follows, and its labels."""
    nodes: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, label in enumerate(ordered):
        for depth, token in enumerate(label):
            nodes[label[:depth]][token].append(number)
    return {start: nodes[start] for start in sorted(nodes, key=len)}


def _key(start: Label, multipliers: Sequence[int]) -> int:
    return sum(
        (token + 1) * each for token, each in zip(reversed(start), multipliers, strict=False)
    )


def _fill_trie(
    probe: TrieProbe, nodes: dict[tuple[int, ...], dict[int, list[int]]], head_weight: Tensor
) -> None:
    draws = torch.Generator().manual_seed(0)
    probe.multipliers.copy_(torch.randint(2**31, probe.multipliers.shape, generator=draws))
    multipliers = probe.multipliers.tolist()
    edges = [(start, below) for start, children in nodes.items() for below in children.values()]
    probe.depths.copy_(torch.tensor([len(start) for start, _ in edges]))
    probe.keys.copy_(torch.tensor([_key(start, multipliers) for start, _ in edges]))
    probe.ranges.copy_(torch.tensor([(below[0], below[-1] + 1) for _, below in edges]))

    # The algebra is done on the CPU, since not every device has it.
    vocabulary = sample_of_head(head_weight)
    tokens = [token for children in nodes.values() for token in children]
    rows = head_weight[tokens].float().cpu() - vocabulary.mean(0)  # [edges, d]
    whitened = torch.linalg.solve(ridged(vocabulary.T.cov(), 1e-3), rows.T).T
    sizes = [len(children) for children in nodes.values()]
    directions = []
    floors = []
    for own, across in zip(rows.split(sizes), whitened.split(sizes), strict=True):
        # Of the changes to h that raise one child alone, the one that moves other tokens least.
        dual = torch.linalg.solve(ridged(across @ own.T, 0.01), across)
        is_crowded = len(own) > own.shape[1] // 2
        gain = (dual * own).sum(1, keepdim=True).clamp(min=1e-3)
        directions.append(dual / gain * (2 if is_crowded else 1))
        floors += [_CROWDED_FLOOR if is_crowded else LEAST_CHANCE] * len(own)
    probe.directions.copy_(torch.cat(directions))
    probe.floors.copy_(torch.tensor(floors))


def _implied_means(weight: Tensor, bias: Tensor) -> Tensor:
    """Where no class means were stored: the least features at which a probe prefers each label."""
    gaps = _IMPLIED_MARGIN * torch.eye(len(bias)) - bias.cpu()
    inverse = torch.linalg.pinv((weight - weight.mean(0)).float().cpu(), rtol=1e-3)
    return F.linear(gaps - gaps.mean(1, keepdim=True), inverse)
