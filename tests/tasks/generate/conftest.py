from tests.generation.conftest import folder, llm, recites

__all__ = ["folder", "llm", "recites"]
