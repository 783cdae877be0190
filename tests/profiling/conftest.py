from tests.explorer.conftest import model

__all__ = ["model"]
