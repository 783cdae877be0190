"""Operator lowerings that both front ends, the passes and users' converters share.

Each module holds one operator family. Its functions emit Relax into the open builder. A parameter
named `of` is a dtype.
"""
