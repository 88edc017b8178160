"""Finds the Python that targets run on: $VIRTUAL_ENV's, or one installed here."""

def _execute(ctx, *command):
    result = ctx.execute(command, timeout = 3600)
    if result.return_code:
        fail("%s failed:\n%s\nActivate an environment that has the requirements, or set PYTHON to Python 3.11-3.13." % (
            " ".join([str(word) for word in command]),
            result.stderr,
        ))

def _python_environment(ctx):
    active = ctx.getenv("VIRTUAL_ENV")
    if active:
        python = active + "/bin/python"
        if not ctx.path(python).exists:
            fail("VIRTUAL_ENV is %s, which has no bin/python. Unset it or activate another." % active)
    else:
        python = str(ctx.path("venv/bin/python"))
        arguments = []
        for requirements in ctx.attr.requirements:
            ctx.watch(requirements)
            arguments += ["-r", ctx.path(requirements)]
        ctx.report_progress("Installing the Python requirements")
        _execute(ctx, ctx.getenv("PYTHON", "python3"), "-m", "venv", "venv")
        _execute(ctx, python, "-m", "pip", "install", "--quiet", *arguments)
    ctx.file("BUILD")
    ctx.file("defs.bzl", "PYTHON = %r\n" % python)

python_environment = repository_rule(
    _python_environment,
    attrs = {"requirements": attr.label_list(allow_files = True)},
)
