"""Checks and times candidates. This needs no compiler, so it can run on another machine."""

RPC_FUNCTION = "tessera.measure.v1"  # the name under which TVM's RPC server runs a job
