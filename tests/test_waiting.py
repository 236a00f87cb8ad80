from prisme_hf import ranks


def test_ranks_outwait_a_first_rank_that_waits_for_another_job(monkeypatch):
    monkeypatch.setattr(ranks, "PartialState", lambda **options: options)
    assert ranks.world()["timeout"].total_seconds() > ranks.WAIT_SECONDS
