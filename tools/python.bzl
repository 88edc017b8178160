"""Python rules that need no download, unlike Bazel's own."""

load("@python_environment//:defs.bzl", "PYTHON")

# Programs start in the caller's directory, so that relative paths mean what the caller expects.
_LAUNCHER = """#!/bin/sh
root="$(cd "$0.runfiles/{workspace}" 2>/dev/null || cd "$TEST_SRCDIR/{workspace}" && pwd)" || exit 1
export PYTHONPATH="$root${{PYTHONPATH:+:$PYTHONPATH}}" PYTHONDONTWRITEBYTECODE=1
cd "${{BUILD_WORKING_DIRECTORY:-.}}" || exit 1
exec "{python}" -P {runner} "$root/{main}" "$@"
"""

def _runfiles(ctx):
    own = ctx.runfiles(ctx.files.srcs + ctx.files.data)
    return own.merge_all([dep[DefaultInfo].default_runfiles for dep in ctx.attr.deps])

def _library(ctx):
    return DefaultInfo(runfiles = _runfiles(ctx))

def _binary(ctx, runner = ""):
    launcher = _LAUNCHER.format(
        workspace = ctx.workspace_name,
        python = PYTHON,
        runner = runner,
        main = ctx.files.srcs[0].short_path,
    )
    ctx.actions.write(ctx.outputs.executable, launcher, is_executable = True)
    return _library(ctx)

def _test(ctx):
    return _binary(ctx, runner = "-m pytest -p no:cacheprovider")

_ATTRS = {
    "srcs": attr.label_list(allow_files = [".py"], doc = "A program's first one is its main."),
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(),
}

py_library = rule(_library, attrs = _ATTRS)
py_binary = rule(_binary, attrs = _ATTRS, executable = True)
py_test = rule(_test, attrs = _ATTRS, test = True)
