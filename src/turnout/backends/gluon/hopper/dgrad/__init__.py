"""Tile loops that sum over a quantised weight's outputs, for input gradients.

Scales vary along that sum, so weights are decoded, scaled and rounded to bf16 in the registers that wgmma reads.
A warpgroup takes a whole half of the tile, which is 128 of the weight's inputs.
"""
