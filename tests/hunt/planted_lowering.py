"""With this in REPRO_OPERATIONS, a hunt's children compile every addition 10% too large."""

from tests.compiled.planting import aten, scaled

(_fault := scaled(aten.add.Tensor)).__enter__()
