import pytest
import torch

from tessera_tvm.integrations.dynamo import compiled_graph


@pytest.fixture
def compiles(monkeypatch):
    """Clears Dynamo's cache, and collects the models that the backend compiles during a test."""
    made, original = [], compiled_graph.compile

    def recording(*args, **options):
        made.append(original(*args, **options))
        return made[-1]

    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(compiled_graph, "compile", recording)
    return made
