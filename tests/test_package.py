"""The source distribution, and the built wheel, installed outside the checkout."""

import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement

from tests.support.manual_examples import MANUAL_PAGES, read_code_blocks
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.sample_configs import list_sample_names

REPOSITORY_ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    """Provide the wheel's `gridtui`, with this environment's packages, so nothing downloads."""
    directory = tmp_path_factory.mktemp("wheel")
    venv = directory / "venv"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory],
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    options = ["--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*pip, "install", *options, *directory.glob("*.whl")], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin/gridtui"


def test_wheel_contains_every_theme_and_sample(executable):
    (package,) = executable.parents[1].glob("lib/*/site-packages/gridtui")
    themes = [path.name for path in (REPOSITORY_ROOT / "themes").glob("*.toml")]
    for directory, names in (("themes", themes), ("sample_configs", list_sample_names())):
        packaged_paths = [path for path in (package / directory).rglob("*") if path.is_file()]
        assert (
            {str(path.relative_to(package / directory)) for path in packaged_paths}
            >= set(names)
            != set()
        )


def test_sdist_has_samples_and_themes_in_package_and_at_top_level(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    expected_names = ["themes/dark.toml", *(f"sample_configs/{n}" for n in list_sample_names())]
    assert names >= {prefix + name for prefix in ("", "gridtui/") for name in expected_names}


def test_build_excludes_every_output_of_samples():
    build_table = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["hatch"]
    _, *ignored_patterns = (REPOSITORY_ROOT / "sample_configs/.gitignore").read_text().splitlines()
    assert {pattern.rstrip("/") for pattern in build_table["build"]["exclude"]} >= {
        *ignored_patterns
    }


def test_every_imported_package_is_declared_dependency():
    """The other tests cannot detect this, as the development packages are importable in them."""
    pending_names = ["gridtui"]
    dependencies = set()
    for name in pending_names:
        requirements = map(Requirement, metadata.requires(name) or [])
        names = {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})}
        pending_names += names - dependencies
        dependencies |= names
    dependencies = {metadata.metadata(name)["Name"] for name in dependencies}
    graph = grimp.build_graph("gridtui", include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules} - {"gridtui"}
    providers = metadata.packages_distributions()
    third_party = imported - sys.stdlib_module_names
    assert "textual" in third_party
    assert [name for name in third_party if dependencies.isdisjoint(providers.get(name, []))] == []


def test_python_examples_pass_strict_mypy_against_installed_wheel(executable, tmp_path):
    examples = [block.text for page in MANUAL_PAGES for block in read_code_blocks(page, "python")]
    assert examples
    # Strict mode reports an unused ignore, so each of these lines must be a type error.
    misuses = """import gridtui
gridtui.submit(gpus="one")  # type: ignore[arg-type]
gridtui.submit(tim_limit=1)  # type: ignore[call-arg]
gridtui.get_job(1).wait().stat  # type: ignore[attr-defined]
gridtui.submit_job  # type: ignore[attr-defined]
"""
    sample = (REPOSITORY_ROOT / "sample_configs/python/refine.py").read_text()
    for index, text in enumerate([*examples, sample, misuses]):
        (tmp_path / f"example_{index}.py").write_text(text)
    options = ["--strict", "--python-executable", executable.with_name("python")]
    subprocess.run([sys.executable, "-m", "mypy", *options, "."], cwd=tmp_path, check=True)


def test_installed_wheel_runs_grid_job_over_ssh(executable, ssh_env):
    cli_env = ssh_env
    arguments = ["grid", cli_env.write_placement("A,n1"), "--post", "cat", "--", "true"]
    result = subprocess.run(
        [executable, *arguments], env=cli_env.env, cwd=cli_env.work_directory, capture_output=True
    )
    assert (result.returncode, result.stdout) == (0, b"A\tsucceeded\t0\tn1\n")
    assert (
        str(executable.parent).encode()
        in Path(f"/proc/{cli_env.get_engine_pid()}/cmdline").read_bytes()
    )


def test_installed_wheel_runs_sample_through_qsubarray(executable, cli_env):
    (sample,) = executable.parents[1].glob(
        "lib/*/site-packages/gridtui/sample_configs/*/squares.sh"
    )
    qsubarray = executable.with_name("qsubarray")
    subprocess.run(
        [qsubarray, "--local", sample, "4"], env=cli_env.env, cwd=cli_env.work_directory, check=True
    )
    assert "3 squared is 9" in cli_env.read_lines("gridtui-1/3.out")


def test_installed_wheel_runs_demo(executable, cli_env):
    cli_env.remove_state_directories()
    with PseudoTerminal(
        [executable, "demo"], cli_env.env | {"LC_ALL": "C.UTF-8"}, cli_env.work_directory, (160, 50)
    ) as terminal:
        terminal.wait_for_text("STORE001", 60)
        terminal.press_keys("q")
        assert terminal.wait_for_exit(60) == 0 and not cli_env.state_directory.path.exists()
