"""Finds the Python that targets run on: $VIRTUAL_ENV's, or one installed here.

On a TPU VM it has an engine's TPU build, even if that means passing over $VIRTUAL_ENV.
"""

# An environment that is set up for either engine's TPU is kept.
_HAS_A_TPU_BUILD = """
from importlib.metadata import distributions
def has(name):
    return any(distributions(name=name))
assert not has("tensorflow") if has("tensorflow-tpu") else has("jax") and has("libtpu")
"""

def _execute(ctx, *command):
    result = ctx.execute(command, timeout = 3600)
    if result.return_code:
        fail("%s failed:\n%s\nActivate an environment that has the requirements, or set PYTHON to Python 3.11-3.13 (3.11 or 3.12 for a TPU)." % (
            " ".join([str(word) for word in command]),
            result.stderr,
        ))
    return result.stdout

def _python_environment(ctx):
    ctx.getenv("PEGASUS_TPU")  # Read by the program below; a change must run this rule again.
    ctx.watch(ctx.attr.chooser)
    base = ctx.getenv("PYTHON", "python3")
    active = ctx.getenv("VIRTUAL_ENV")
    python = active + "/bin/python" if active else None
    if python and not ctx.path(python).exists:
        fail("VIRTUAL_ENV is %s, which has no bin/python. Unset it or activate another." % active)
    chosen = _execute(ctx, python or base, ctx.path(ctx.attr.chooser)).strip()
    if python and "tpu" in chosen and ctx.execute([python, "-c", _HAS_A_TPU_BUILD]).return_code:
        base, python = ctx.getenv("PYTHON", python), None
    if not python:
        python = str(ctx.path("venv/bin/python"))
        arguments = []
        ctx.watch(Label("//:requirements.txt"))  # The others may include it.
        for requirements in [Label("//:" + chosen), ctx.attr.test_requirements]:
            ctx.watch(requirements)
            arguments += ["-r", ctx.path(requirements)]
        ctx.report_progress("Installing " + chosen)
        _execute(ctx, base, "-m", "venv", "venv")
        _execute(ctx, python, "-m", "pip", "install", "--quiet", *arguments)
    ctx.file("BUILD")
    ctx.file("defs.bzl", "PYTHON = %r\n" % python)

python_environment = repository_rule(
    _python_environment,
    attrs = {
        "chooser": attr.label(doc = "Prints the requirements file that suits this machine."),
        "test_requirements": attr.label(),
    },
)
