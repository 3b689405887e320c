"""The filter term `output:`, which searches the outputs on their nodes."""

from gridtui.client.output_scan import OutputSearchResult
from gridtui.console.screens.jobs.subjob_model import SubjobTableModel
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.fake_engine import build_sales_rows
from tests.support.pseudo_terminal import PseudoTerminal


def test_an_unsearched_output_matches_neither_a_term_nor_its_negation():
    model = SubjobTableModel()
    rows = build_sales_rows()[:3]
    model.update_rows(rows)
    assert model.find_matching_rows([0], '!output:"a b"') == []
    model.output_results = {
        "a b": OutputSearchResult(frozenset([rows[0].id]), {rows[1].id: "down"})
    }
    assert model.find_matching_rows([0], 'output:"a b"') == [rows[0]]
    assert model.find_matching_rows([0], '!output:"a b"') == [rows[2]]
    assert model.find_matching_rows([0], f'output:"a b" {rows[2].name}') == []


def test_the_console_lists_matches_and_names_what_it_could_not_search(cli_env):
    cli_env.run_cli("sweep", "--param", "n=1..4", "--", "echo", "ERROR{n}")
    cli_env.run_cli("run", "--", "rm", next(cli_env.client.list_subjobs("1.n=4")).output_path)
    cli_env.run_cli("forget", "2")
    env = cli_env.env | {"LC_ALL": "C.UTF-8"}
    with PseudoTerminal([GRIDTUI_EXECUTABLE], env, cli_env.work_directory, (120, 30)) as terminal:
        terminal.press_and_wait("", "n=4")
        terminal.press_and_wait("\r/output:ERROR[23]", "2 of 4", "1 output not searched")
        terminal.press_and_wait("(", "0 of 4", "not a regular expression")
