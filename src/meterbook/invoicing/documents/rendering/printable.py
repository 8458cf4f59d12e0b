"""Users' text, made fit for a font and for XML."""

_NO_BREAK_SPACES = "\xa0\u202f"


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(map(_shown, text.replace("\r\n", "\n")))


def _shown(character: str) -> str:
    """No font has a control or unassigned character, so it is spelled out."""
    if character in _NO_BREAK_SPACES:
        return "\xa0"
    if character.isspace():
        return character if character == "\n" else " "
    return (
        character
        if character.isprintable() or character in "\u200c\u200d"
        else ascii(character)[1:-1]
    )
