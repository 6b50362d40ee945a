"""The inputs of a reproducer. A script gets a copy of these functions, so they use only torch."""

import zipfile

import torch


def storage_size(shape: tuple, strides: tuple, offset: int) -> int:
    return offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if all(shape) else 0


def made_up(size: int, dtype: torch.dtype, device: str, seed: int, low: float, high: float) -> torch.Tensor:
    """Values from low to below high, hashed from their positions, so that every machine gets the same."""
    storage, prime = torch.empty(size, dtype=dtype, device=device), 2**31 - 1
    flat = torch.view_as_real(storage).view(-1) if dtype.is_complex else storage
    for start in range(0, len(flat), 2**24):
        position = torch.arange(start, min(start + 2**24, len(flat)), device=device)
        mixed = (position * 48271 + seed * 69621) % prime
        for _ in range(3):
            mixed = (mixed * mixed + position) % prime
        values = (mixed % 2**24).double() * ((high - low) / 2**24) + low
        flat[start : start + 2**24] = values if flat.is_floating_point() else values.floor()
    return storage


def saved(file: str, name: str, dtype: torch.dtype, device: str) -> torch.Tensor:
    """The file is a ZIP archive of raw bytes, so reading it runs no code."""
    with zipfile.ZipFile(file) as archive:
        data = bytearray(archive.read(name))
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).to(device)
