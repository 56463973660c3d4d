"""Build the last commit, and use it as a newcomer would, in new environments outside the checkout.

    python tests/release/check_install.py                        # every environment
    python tests/release/check_install.py wheel git              # those without extras
    python tests/release/check_install.py --keep /tmp/check jax  # a second run replaces only ours

An environment holds the lowest versions that pyproject.toml declares, so each bound is one that has
run. The exceptions test the other end: `git` takes the newest of everything, and a framework
chooses its own NumPy, SciPy and so on. The environments are made by the Python of `--python`.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
COMMITTED = subprocess.check_output(["git", "show", "HEAD:pyproject.toml"], cwd=ROOT, text=True)
PROJECT = tomllib.loads(COMMITTED)["project"]
EXTRAS = PROJECT["optional-dependencies"]
ENVIRONMENTS = ["wheel", "git", *EXTRAS]
ON_CPU = ("torch", "jax", "tensorflow")
FRAMEWORKS = (*ON_CPU, "cupy", "flax", "mlx", "transformers")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


class CheckError(Exception):
    pass


def run(*command, status=0, **options):
    """What a command prints, if it exits with `status`."""
    command = [str(x) for x in command]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    if done.returncode != status:
        raise CheckError(
            f"{shlex.join(command)} exited with {done.returncode}, not {status}:\n{done.stdout}"
        )
    return done.stdout


def requirements(texts):
    """Those of these requirements that apply on this platform."""
    return [x for x in map(Requirement, texts) if x.marker is None or x.marker.evaluate()]


def lowest(texts):
    """Each requirement, pinned to its lower bound."""
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in requirements(texts)
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


def pins(name):
    own = EXTRAS.get(name, [])
    return lowest(own if name in ("git", *FRAMEWORKS) else [*PROJECT["dependencies"], *own])


def build(folder):
    """Clone the last commit, and build its wheel by way of its sdist."""
    source, dist = folder / "source", folder / "dist"
    for old in (source, dist):
        shutil.rmtree(old, ignore_errors=True)
    run("git", "clone", "--quiet", ROOT, source)
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", dist, cwd=source)
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", dist, *dist.glob("*.tar.gz"))
    (wheel,) = dist.glob("*.whl")
    return source, wheel


def install(name, home, python, source, wheel):
    if not home.exists():
        run(python, "-m", "venv", "--without-pip", home)
    pip = [*PIP, "--python", home / "bin" / "python"]
    ours = {"wheel": wheel, "git": f"git+{source.as_uri()}"}.get(name, f"{wheel}[{name}]")
    run(*pip, "uninstall", "--yes", PROJECT["name"])
    run(*pip, "install", "--no-compile", ours, *pins(name))


def users_folder(folder):
    """A project whose modules have the names of our source folders."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for module in ("backends", "conformance"):
        (folder / f"{module}.py").write_text('OWNER = "the user"\n')
    for program in ("uses.py", "typed.py"):
        shutil.copy(Path(__file__).with_name(program), folder)
    return folder


def commands(name):
    """What is run in an environment: the command, its exit status, and words that it must print."""
    if name in ("wheel", "git"):
        yield "agnostic demo", 0, "top words found"
        yield "agnostic info", 0, "pip install torch"
        yield "agnostic-conformance --quick", 0, "numpy"
        yield "agnostic-conformance --backend jax", 2, "pip install jax"
        yield "python uses.py no_extras", 0, ""
        mypy = shlex.quote(str(Path(sys.executable).with_name("mypy")))
        yield f"{mypy} --strict --python-executable python typed.py", 0, "Success"
    elif name in ON_CPU:
        yield f"agnostic demo --backend {name}", 0, "top words found"
        yield f"agnostic-conformance --quick --backend {name}", 0, name
        yield f"python uses.py {name}", 0, ""
    elif name == "cupy" and shutil.which("nvidia-smi"):
        yield "agnostic-conformance --quick --backend cupy", 0, "cupy"
    elif name == "cupy":
        yield "agnostic info", 0, "needs an NVIDIA GPU"
        yield "agnostic demo --backend cupy", 2, "needs an NVIDIA GPU"
        yield "agnostic-conformance --backend cupy", 2, "needs an NVIDIA GPU"
    elif name == "mpi":
        yield "mpiexec -n 2 python uses.py mpi", 0, ""
    else:
        yield f"python uses.py {name}", 0, ""


def check(name, folder, python, source, wheel):
    home, project = folder / name, users_folder(folder / "project")
    install(name, home, python, source, wheel)
    variables = {key: x for key, x in os.environ.items() if not key.startswith("AGNOSTIC_")} | {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(project),
        "XDG_CACHE_HOME": str(project / "cache"),
    }
    options = {"cwd": project, "env": variables}
    names = [x.name for x in requirements([*EXTRAS.get(name, []), *PROJECT["dependencies"]])]
    print(" ", run("python", "uses.py", "versions", *names, **options).strip(), flush=True)
    for command, status, words in commands(name):
        said = run(*shlex.split(command), status=status, **options)
        if words not in " ".join(said.split()) or "Traceback" in said:
            raise CheckError(f"{command} should print {words!r} and no traceback:\n{said}")
        print(f"  ok  {command}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ENVIRONMENTS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the environments here")
    parser.add_argument("--python", default=sys.executable, help="the Python of new environments")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(ENVIRONMENTS)):
        parser.error(f"no environment {unknown[0]!r}; choose from {', '.join(ENVIRONMENTS)}")
    failed = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.keep or Path(temporary)).resolve() / "agnostic-release"
        folder.mkdir(parents=True, exist_ok=True)
        source, wheel = build(folder)
        print(wheel.name, "of", run("git", "log", "-1", "--oneline", cwd=source).strip())
        for name in args.names or ENVIRONMENTS:
            print(name, flush=True)
            try:
                check(name, folder, args.python, source, wheel)
            except CheckError as error:
                print(f"  FAILED  {error}", flush=True)
                failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
