"""Hypothesis strategies for valid and almost valid placement lines."""

from hypothesis import strategies as st

PLACEMENT_TOKENS = [
    *(b"D1", b"n1", b"N1", b"n2", b"5", b"x" * 31, b",", b",", b",", b";", b"*", b"=", b"#"),
    *(b" ", b"\t", b"\r", b"\0", b"\f", b"\x1b", b'"', b"\xff", b"\x95\\", b"\xef\xbb\xbf"),
    *(text.encode() for text in ("，", "　", "；", "表", "e\u0301", "\u2028", "FORMATID")),
]
COMPLETE_LINES = [
    *(b"FORMATID=0101", b"FORMATID=0202", b"formatid=102", b"*=n1,n2", b"*=N1,", b"", b"# note"),
    *(b"D1,n1", b"D2,N1,n2;x", b"D3,*", b"D1,,,n01", b"D4,n2,n01"),
    b"D5," + b",".join(b"n%d" % n for n in range(127)),
]

line_fragments = st.lists(st.sampled_from(PLACEMENT_TOKENS), max_size=7).map(b"".join)
placement_lines = st.builds(
    bytes.__add__,
    st.sampled_from(COMPLETE_LINES) | line_fragments,
    st.sampled_from([b"\n", b"\r\n"]),
)
