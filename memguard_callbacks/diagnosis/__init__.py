"""From an error to the resource that ran out, its cause and what to do."""

from memguard_callbacks.diagnosis.classify import MAX_TEXT_LENGTH, explain
from memguard_callbacks.diagnosis.explanation import Explanation

__all__ = ["MAX_TEXT_LENGTH", "Explanation", "explain"]
