"""Showing text that the guard didn't write."""


def printable(text: object) -> str:
    """Escape control characters, so that users' text can't move the cursor or start a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
