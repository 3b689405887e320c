"""Text that is likely to break a parser, a renderer or a width calculation."""

HOSTILE_FRAGMENTS = [
    *("[bold]", "[/]", "[/a]", "[@click=app.quit]x[/]", "[$nothing]", "\\[", "{0} %s ${x", "{"),
    *("\x1b[31m", "\x1b[2J", "\x1b]0;title\x07", "\x1b[38;5;999m", "\x1b", "\x9b", "\x07\x08\x7f"),
    *(
        "売上",
        "，",
        "e\u0301\u0301",
        "\u0301",
        "👩\u200d👩\u200d👧",
        "☺\ufe0f",
        "\u202eabc",
        "\ufeff",
    ),
    *("\r", "\r\n", "\n\n", "\t", " ", "\u2028", "\x0b\x0c\x1c", "\x85", "İß", "²", "٣"),
    *("'", '"', "\\", "*", "!", "=", ",", ";", "~", "~nobody/", "../", "/", "-", "$(id)"),
    *("0", "-1", "1e999", "nan", "9" * 30, "w" * 300, "node[1-", "node[9-1]"),
]
PLAUSIBLE_TEXTS = [
    *("A>B,C>D!Z", '{"A": {"class": "a.sh"}}', "D9,node1;x\n", "FORMATID=0202\n", "[schedule]\n"),
    *("state:failed", "!succeeded", "output:error", "node1", "node[1-2]", "pid", "USR1", "5", "2h"),
    *("retries=1", "time_limit=1s", "np=2", "echo hello", "sales", "new.toml", "new.flow"),
    *("sales.placement", "grid.toml", "close.flow", "sweep.toml", "broken.placement"),
]


def generate_hostile_text(rng):
    """Return a few fragments, which are occasionally repeated to fill many screens."""
    text = "".join(rng.choices(HOSTILE_FRAGMENTS + PLAUSIBLE_TEXTS, k=rng.randint(1, 6)))
    return text * rng.choices([1, 30, 2000], [40, 4, 1])[0]
