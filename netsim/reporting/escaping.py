"""Escape users' text for LaTeX, matplotlib and spreadsheets."""

import re

_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    # After `\\`, a leading `[` or `*` would be read as its argument.
    | {char: f"{{{char}}}" for char in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "µ": r"$\mu$", "ε": r"$\varepsilon$"}
    | {"–": "--", "…": r"\ldots{}"}
)


def replace_control_characters(text: str) -> str:
    """Replace line breaks and other unprintable characters, which SVG forbids, with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally."""
    return re.sub(r"-(?=-)", "-\0", text).translate(_LATEX_ESCAPES).replace("\0", "{}")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
