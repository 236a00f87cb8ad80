"""The cache of states, which all fits share."""

import gc
from unittest import mock

from support import some_ids, tiny_lm

from prisme_hf.data.rows import TokenRows
from prisme_hf.training import states
from prisme_hf.training.states import StateStore, cache_folder


def rows(seed):
    return TokenRows.from_pairs([(ids, [1]) for ids in some_ids(10, 30, seed=seed).tolist()])


def test_the_cache_keeps_the_latest_states_under_its_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(states.constants, "HF_ASSETS_CACHE", tmp_path)
    lm = tiny_lm()
    cap = 2.5 * states.gigabytes(300, 2, 32)
    paths = []
    with mock.patch.object(states, "weights_digest", wraps=states.weights_digest) as hashing:
        for seed in range(4):
            paths += StateStore(lm, rows(seed), cache_folder(), cap, taps=2).paths
            gc.collect()
    assert set(cache_folder().glob("*.safetensors")) == set(paths[2:])
    assert hashing.call_count == 1


def test_a_folder_that_the_user_named_loses_nothing(tmp_path):
    for seed in range(2):
        StateStore(tiny_lm(), rows(seed), tmp_path, 1.5 * states.gigabytes(300, 2, 32), taps=2)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
