"""The one kind of error that is the user's to mend."""

_LONGEST_QUOTE = 80


class InputError(Exception):
    """Something that a user or an administrator wrote cannot be used. The message gives cause and cure."""


def quoted(value: object) -> str:
    """A user's text, safe to put in a message: short, on one line, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")
