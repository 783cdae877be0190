"""Tunes TIR kernels with MetaSchedule's evolutionary search, mutators and cost model.

`search` drives it, `rules` chooses its rules for a target, and `register_tiling` is a rule of ours.
"""
