"""Makes a small call take the way of a large one through the oracle."""

from repro.oracle import boxes, cuts, judging


def in_small_slabs(monkeypatch, elements=96):
    monkeypatch.setattr(boxes, "slab", lambda device: elements)
    monkeypatch.setattr(judging, "ON_HOST", 0)
    monkeypatch.setattr(cuts, "UNCUT", 0)
