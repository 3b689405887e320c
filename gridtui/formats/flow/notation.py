"""A recursive-descent parser for the flow notation, whose grammar is in docs/flows.md.

The parser recovers from syntax errors, so that an incomplete flow can still be drawn.
"""

import re
from typing import NamedTuple

from gridtui.formats.flow.source import MAX_ORDERS, OffsetDiagnostic

MAX_IDENTIFIERS = 10 * MAX_ORDERS
MAX_ID_LENGTH = 200
MAX_NOTATION_DIAGNOSTICS = 100

_WHITESPACE = re.compile(r"\s*")
_ID = re.compile(r"([^\s\0()<>:!,={}+]+)\s*")
_KEY = re.compile(r"([^\s\0()<>:!,={}]+)\s*")
_UNTIL_NEXT_OPERATOR = re.compile(r"(?s:.)(?:(?<=\()[^()<>!]*+\))?[^,<>+!]*")
_REST_OF_PARENTHESES = re.compile(r"[^)<>!]*\)?\s*")


class OrderReference(NamedTuple):
    """An occurrence of an order's id in the notation."""

    id: str
    offset: int

    def build_diagnostic(self, code: str, message: str) -> OffsetDiagnostic:
        """Return an error that marks this occurrence."""
        return OffsetDiagnostic(code, message, self.offset, len(self.id))


class TransferClause(NamedTuple):
    """`target(source:key:parameter)`: sets the target's parameter to the source's value `key`."""

    target_id: str
    source: OrderReference
    key: str
    parameter: str


class Stage(NamedTuple):
    """`A,B<C`: orders that run in parallel, and further orders that the next stage waits for."""

    orders: list[OrderReference]
    awaited_orders: list[OrderReference]


type Chain = list[Stage]
"""`A>B>C`: stages that run in sequence."""


class ParsedNotation(NamedTuple):
    """The syntax tree of a notation, and its syntax errors."""

    chains: list[Chain]
    finally_order: OrderReference | None
    transfers: list[TransferClause]
    diagnostics: list[OffsetDiagnostic]

    @property
    def stages(self) -> list[Stage]:
        return [stage for chain in self.chains for stage in chain]


class _LimitExceededError(Exception):
    """Aborts parsing when the notation is too large, or has too many errors."""


def parse_notation(text: str) -> ParsedNotation:
    """Parse as much of `text` as possible. Errors are returned as diagnostics, never raised."""
    parser = _NotationParser(text)
    try:
        return parser.parse_flow()
    except _LimitExceededError:
        return ParsedNotation([], None, [], parser.diagnostics)


class _NotationParser:
    """Has a method for each grammar rule. `expected` describes a token in error messages."""

    def __init__(self, text: str) -> None:
        self.diagnostics: list[OffsetDiagnostic] = []
        self._text = text.rstrip()
        self._offset = 0
        self._identifier_count = 0
        self._order_ids: set[str] = set()
        self._transfers: list[TransferClause] = []
        self._skip_pattern(_WHITESPACE)

    def parse_flow(self) -> ParsedNotation:
        """Parse chains joined by `+`, and then an optional `!` and finally order."""
        if not self._text:
            message = "there is no notation: write one such as A>B,C>D, before the orders"
            return ParsedNotation([], None, [], [OffsetDiagnostic("no-notation", message, 0)])
        chains = [self._parse_chain()]
        while self._accept_token("+"):
            chains.append(self._parse_chain())
        finally_order = None
        if self._accept_token("!"):
            finally_order = self._parse_order('the finally order after "!"')
            if self._peek_character():
                self._report_error("a flow ends with its one finally order: move this before the !")
        chains = list(filter(None, chains))
        return ParsedNotation(chains, finally_order, self._transfers, self.diagnostics)

    def _parse_chain(self) -> Chain:
        """Parse an optional `(A,B)` prefix, and then stages joined by `>`."""
        stages = []
        if self._accept_token("("):
            stages.append(Stage(self._parse_id_list("an order that the branch waits for"), []))
            if not self._accept_token(")"):
                self._report_unexpected('"," or ")"')
                self._skip_pattern(_REST_OF_PARENTHESES)
            if self._peek_character() == ">":
                self._report_error('">" cannot follow the parenthesis: write (A,B)C or A,B>C')
                self._accept_token(">")
        stages.append(self._parse_stage())
        while self._accept_token(">"):
            stages.append(self._parse_stage())
        return [stage for stage in stages if stage.orders]

    def _parse_stage(self) -> Stage:
        """Parse orders joined by `,`, and then an optional `<` and the orders to wait for."""
        orders = []
        while True:
            if order := self._parse_order("an order"):
                orders.append(order)
            self._skip_to_operator(",<>+!", '">", "," or "+"')
            if not self._accept_token(","):
                break
        awaited = self._parse_id_list("an order to wait for") if self._accept_token("<") else []
        self._skip_to_operator(">+!", '">" and the stage that waits')
        return Stage(orders, awaited)

    def _parse_id_list(self, expected: str) -> list[OrderReference]:
        references = [self._parse_id(expected)]
        while self._accept_token(","):
            references.append(self._parse_id(expected))
        return list(filter(None, references))

    def _parse_order(self, expected: str) -> OrderReference | None:
        """Parse an order id and its optional transfers. `expected` is for the error message."""
        order = self._parse_id(expected)
        if order and self._accept_token("("):
            while self._parse_transfer(order.id):
                if self._accept_token(")"):
                    return order
                if not self._accept_token(",") and not _ID.match(self._text, self._offset):
                    self._report_unexpected(f'")" to end the transfers of {order.id}')
                    break
            self._skip_pattern(_REST_OF_PARENTHESES)
        return order

    def _parse_transfer(self, target_id: str) -> bool:
        """Parse and record one transfer. Return False after a syntax error."""
        source = self._parse_id("a transfer such as SOURCE:key:parameter")
        if not source:
            return False
        keys = []
        for expected in (
            f"the key of a value of {source.id}",
            f"the parameter of {target_id} to set",
        ):
            if not self._accept_token(":"):
                self._report_unexpected(f'":" and {expected}')
                return False
            if not (key := self._parse_identifier(_KEY, expected)):
                return False
            keys.append(key.id)
        self._transfers.append(TransferClause(target_id, source, *keys))
        return True

    def _parse_id(self, expected: str) -> OrderReference | None:
        if order := self._parse_identifier(_ID, expected):
            self._order_ids.add(order.id)
            if len(order.id) > MAX_ID_LENGTH:
                self._abort_parsing(order, f"{MAX_ID_LENGTH} characters in an id: shorten this one")
            if len(self._order_ids) > MAX_ORDERS:
                self._abort_parsing(order, f"{MAX_ORDERS:,} orders: split it")
        return order

    def _parse_identifier(self, pattern: re.Pattern[str], expected: str) -> OrderReference | None:
        """Consume an identifier that matches `pattern`, or report that it was `expected`."""
        match = pattern.match(self._text, self._offset)
        if not match:
            self._report_unexpected(expected)
            return None
        identifier = OrderReference(match[1], self._offset)
        self._offset = match.end()
        self._identifier_count += 1
        if self._identifier_count > MAX_IDENTIFIERS:
            limit = f"{MAX_IDENTIFIERS:,} ids and keys, repeats included: split it"
            self._abort_parsing(identifier, limit)
        return identifier

    def _peek_character(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def _accept_token(self, operator: str) -> bool:
        """Consume `operator` if it is next, and return whether it was."""
        if is_next := self._text.startswith(operator, self._offset):
            self._offset += 1
            self._skip_pattern(_WHITESPACE)
        return is_next

    def _skip_pattern(self, pattern: re.Pattern[str]) -> None:
        if match := pattern.match(self._text, self._offset):
            self._offset = match.end()

    def _skip_to_operator(self, operators: str, expected: str) -> None:
        """Report and skip any text before one of `operators` or the end of the notation."""
        while self._peek_character() not in operators:
            self._report_unexpected(expected)
            self._skip_pattern(_UNTIL_NEXT_OPERATOR)

    def _report_unexpected(self, expected: str) -> None:
        """Report an error at the next token, where the grammar requires `expected`."""
        identifier = _ID.match(self._text, self._offset)
        token = identifier[1][:40] if identifier else self._peek_character()
        line_prefix = self._text[self._text.rfind("\n", 0, self._offset) + 1 : self._offset]
        if token == "\0":
            self._report_error("a flow cannot contain a NUL character: save the text as UTF-8")
        elif (line_prefix + token).lstrip().startswith(("#", "//")) or token.startswith("#"):
            self._report_error("a flow has no comments: remove this one", len(token))
        elif token:
            self._report_error(f'expected {expected}, not "{token}"', len(token))
        else:
            self._report_error(f"expected {expected}, but the notation ends here")

    def _report_error(self, message: str, length: int = 1) -> None:
        if not self.diagnostics or self.diagnostics[-1].offset < self._offset:
            self.diagnostics.append(OffsetDiagnostic("bad-notation", message, self._offset, length))
        if len(self.diagnostics) >= MAX_NOTATION_DIAGNOSTICS:
            raise _LimitExceededError

    def _abort_parsing(self, reference: OrderReference, limit: str) -> None:
        message = f"the flow exceeds the limit of {limit}"
        self.diagnostics.append(reference.build_diagnostic("too-large", message))
        raise _LimitExceededError
