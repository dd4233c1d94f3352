"""MXFP4: 4-bit E2M1 codes, two to a byte with the even input low, times 2^(scale - 127) for each 32 inputs."""

from .checkpoint import decode, encode, shape, wrap  # noqa: F401
