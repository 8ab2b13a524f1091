from tests.hunting.conftest import hunt

__all__ = ["hunt"]
