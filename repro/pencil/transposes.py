"""One transpose between neighbouring pencils."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from repro.pencil.geometry import Geometry
from repro.pencil.transports.base import Exchange, Transport
from repro.runtime import overlap


def prepare(
    geometry: Geometry,
    transport: Transport,
    local: Tensor,
    out: Tensor,
    source: str,
    target: str,
    order: tuple[int, ...],
) -> Callable[[], None]:
    """Allocate the buffers, and return the function that moves the data. ``order`` is a block's layout."""
    rank = transport.world.rank
    partners = geometry.partners(source, target, rank)
    sends = {peer: local[geometry.block(source, rank, target, peer)].permute(order) for peer in partners}
    receives = {peer: out[geometry.block(target, rank, source, peer)].permute(order) for peer in partners}
    largest = geometry.largest_block(source, target, rank) * local.element_size()
    own = sends.pop(rank), receives.pop(rank)
    return transport.prepare(Exchange(sends, receives, own, overlap.overlaps(local, out), partners, largest))
