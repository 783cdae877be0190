"""Tunes TIR kernels with MetaSchedule's evolutionary search, mutators and cost model.

`search` drives it, and `rules` chooses its rules for a target. `register_tiling` and `extensions`
add rules of ours, and `tiles` and `gpu_tiles` decide the first candidates.
"""
