"""Runs test code inside the engine's process, to inject a fault or to observe it."""


def patch_engine(cli_env, source):
    """Make each engine that starts from now on execute `source` first."""
    directory = cli_env.root_directory / "patch"
    directory.mkdir()
    (directory / "engine_patch.py").write_text(source)
    (directory / "sitecustomize.py").write_text(
        "import sys\nif 'gridtui.engine.daemon' in sys.orig_argv: import engine_patch"
    )
    cli_env.env["PYTHONPATH"] = str(directory)
