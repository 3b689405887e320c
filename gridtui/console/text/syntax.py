"""Line tokenizers for syntax highlighting of each kind of file that the editor opens."""

import re
from collections.abc import Iterator

type TokenSpan = tuple[int, int, str]
"""A token's start index, end index and type."""

# A list of nodes or values is one span: each change of colour sends about 20 bytes.
_COMMENT_OR_DIRECTIVE = (
    r"\ufeff?(?:\s*(?P<comment>#.*)|\s*(?P<keyword>(?i:FORMATID)|\*)\s*(?P<mark>=)(?P<node>.*))"
)
_DATA_ID = r"(?P<name>[^,;]*)"
_PRIORITY_FIELDS = r"(?:(?P<mark2>,)(?P<number>[^,;]*))?(?:(?P<mark3>,)(?P<keyword2>[^,;]*))?"
_NODES_AND_INFO = r"(?:(?P<mark4>,)(?P<node2>[^;]*))?(?:(?P<mark5>;)(?P<string>.*))?"
_TOML_STRING = r"""(?P<string>"(?:[^"\\]|\\.)*"?|'[^']*'?)"""
_TOML = (
    r"(?P<comment>#.*)|^\s*(?P<keyword>\[\[?[\w\"'].*?\]\]?)\s*(?=#|$)"
    rf"|(?P<name>(?<![\w.-])[\w.-]++)\s*(?==)|{_TOML_STRING}"
    r"|(?P<number>\b(?:true|false|\d[\w:.+-]*))|(?P<mark>=)"
)
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_FLOW = (
    rf"(?P<node>{_JSON_STRING})(?=\s*:)|(?P<string>{_JSON_STRING})"
    r"|(?P<keyword>[<>!+])|(?P<mark>[(),:{}])"
)

TOKEN_STYLE_NAMES = {
    "comment": "muted italic",
    "keyword": "accent",
    "mark": "muted",
    "name": "bold",
    "number": "secondary",
    "node": "primary",
    "string": "success",
}
GRAMMAR_PATTERNS = {
    "plain": re.compile(r"(?!)"),
    "placement": re.compile(f"^(?:{_COMMENT_OR_DIRECTIVE}|{_DATA_ID}{_NODES_AND_INFO})"),
    "prioritized": re.compile(
        f"^(?:{_COMMENT_OR_DIRECTIVE}|{_DATA_ID}{_PRIORITY_FIELDS}{_NODES_AND_INFO})"
    ),
    "job": re.compile(_TOML),
    "config": re.compile(_TOML),
    "flow": re.compile(_FLOW),
    "holidays": re.compile(r"^\s*(?:(?P<comment>#.*)|(?P<number>\d[\d./-]*))"),
}


def tokenize_line(grammar: str, text: str, stop: int) -> Iterator[TokenSpan]:
    """Yield the tokens of `text` that start before index `stop`, and possibly a few more.

    `grammar` is a key of GRAMMAR_PATTERNS, and each token type is a key of TOKEN_STYLE_NAMES.
    """
    for match in GRAMMAR_PATTERNS[grammar].finditer(text, 0, stop + 200):
        for group_name, token in match.groupdict().items():
            if token:
                yield *match.span(group_name), group_name.rstrip("0123456789")
