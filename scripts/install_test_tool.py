"""Install a program that the tests need at the given path, whose last component selects it.

python3.6  A symlink to the oldest Python that a node may have, from pyenv or conda-forge.
openssh    A prefix with OpenSSH's client and server from conda-forge, newer than Debian's.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_from_conda_forge(package_spec: str, prefix: Path) -> None:
    virtual_packages = VirtualPackage.detect()
    packages = await solve(["conda-forge"], [package_spec], virtual_packages=virtual_packages)
    await install(packages, target_prefix=prefix, show_progress=False)


def link_oldest_python(link_path: Path) -> None:
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    python = next(pyenv_root.glob("versions/3.6*/bin/python"), None)
    if python is None:
        prefix = link_path.with_name("conda")
        asyncio.run(install_from_conda_forge("python 3.6.*", prefix))
        python = prefix / "bin/python"
    link_path.unlink(missing_ok=True)
    link_path.symlink_to(python)


tool_path = Path(sys.argv[1]).absolute()
tool_path.parent.mkdir(exist_ok=True)
match tool_path.name:
    case "python3.6":
        link_oldest_python(tool_path)
    case "openssh":
        asyncio.run(install_from_conda_forge("openssh 10.5.*", tool_path))
    case _:
        sys.exit(__doc__)
