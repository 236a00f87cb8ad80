from types import SimpleNamespace

import torch
from support import some_ids
from torch.testing._internal.distributed.fake_pg import FakeStore

from prisme_hf.training import sharding


def test_a_rank_holds_only_its_share_of_the_layers_after_a_forward(base, monkeypatch):
    """This process stands in for the first of four ranks."""
    ranks = SimpleNamespace(device=torch.device("cpu"), num_processes=4)
    monkeypatch.setattr(sharding, "world", lambda: ranks)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        with torch.no_grad():
            lm = sharding.load_sharded(str(base))
            lm.model(input_ids=some_ids(1, 4))
        weights = list(lm.model.layers.parameters())
        assert 4 * sum(w.to_local().numel() for w in weights) == sum(w.numel() for w in weights)
    finally:
        torch.distributed.destroy_process_group()
