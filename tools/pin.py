"""Renews the three files of pinned requirements from pyproject.toml. Needs uv.

Usage: python -m tools.pin [OPTIONS OF `uv pip compile`, such as --upgrade]
"""

import pathlib
import subprocess
import sys
import tempfile
import tomllib

_ROOT = pathlib.Path(__file__).parent.parent
_TPU_BUILD = "tensorflow-tpu==2.19.1"  # 2.20.0 aborts at import.
_LINUX = "--python-platform=x86_64-manylinux_2_31"
# What tracing a step imports, and the compiler.
_TOOLCHAIN = [
    _TPU_BUILD,
    "jax==0.10.2",
    "etils[epath]",
    "google-crc32c",
    "regex",
    "sentencepiece",
    "tqdm",
]


def pin(name: str, purpose: str, wanted: list[str], target: str, override: str = "") -> None:
    path = _ROOT / name
    with tempfile.NamedTemporaryFile("w") as overrides:
        print(override, file=overrides, flush=True)
        options = [target, "--python-version=3.11", f"--overrides={overrides.name}", *sys.argv[1:]]
        subprocess.run(
            [
                "uv",
                "pip",
                "compile",
                "-",
                "-q",
                "--no-annotate",
                "--no-header",
                "-o",
                path,
                *options,
            ],
            input="\n".join(wanted).encode(),
            check=True,
        )
    path.write_text(f"# {purpose} tools/pin.py writes this file.\n{path.read_text()}")


def main() -> None:
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = project["dependencies"] + extras["tpu"] + extras["hub"] + extras["ctranslate2"]
    # tensorflow-text requires stock TensorFlow, which would overwrite the TPU build.
    # JAX needs a newer libtpu than that build can use.
    everything = wanted + extras["saved-model"] + extras["jax"] + extras["serve"]
    pin("requirements.txt", "Every package for a CPU, pinned.", everything, "--universal")
    others = [requirement for requirement in wanted if not requirement.startswith("tensorflow>")]
    purpose = "For a TPU, on Python 3.11 or 3.12. Add pegasus-trainer with --no-deps."
    pin("requirements-tpu.txt", purpose, [_TPU_BUILD, *others], _LINUX)
    purpose = "The toolchain of `pegasus preflight`, installed with --no-deps."
    pin("pegasus/preflight/requirements.txt", purpose, _TOOLCHAIN, _LINUX, "libtpu==0.0.42.1")


if __name__ == "__main__":
    main()
