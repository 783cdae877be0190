"""Tensors and training across a mesh of processes.

The language records tapes on whole tensors. `planner.py` gives each value of a tape a sharding and
inserts collectives, and `lowering.py` writes one rank's tape from that plan. The language reaches
both through `partitioner.py`, which every mesh carries.
"""
