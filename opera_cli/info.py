"""`opera-kernels info`: what is installed, which backends run here, and whether they are right."""

import platform
from importlib.metadata import distributions

from opera_cli.terminal import print_table, results
from opera_kernels import __version__
from opera_kernels.ops import diagnostics

PACKAGES = ("torch", "triton", "transformers")


def _version(package: str) -> str:
    return next((found.version for found in distributions(name=package)), "(not installed)")


def show_backends() -> None:
    versions = ", ".join(f"{package} {_version(package)}" for package in PACKAGES)
    results.print(f"opera-kernels {__version__}, {versions}, Python {platform.python_version()}\n", soft_wrap=True)
    choices = diagnostics.describe()
    rows = [(choice.op, choice.device, choice.backend, choice.reason) for choice in choices]
    print_table("Backends in use", ("Op", "Device", "Backend", "Why"), rows)
    unavailable = {(name, choice.device, why): None for choice in choices for name, why in choice.unavailable.items()}
    print_table("Not available", ("Backend", "Device", "Why"), unavailable)


def check_backends() -> bool:
    checks = diagnostics.check()
    rows = [
        (c.op, c.device, c.backend, c.dtype, f"{c.error:.1e}", f"{c.tolerance:.0e}", "ok" if c.ok else "FAILED")
        for c in checks
    ]
    columns = ("Op", "Device", "Backend", "Dtype", "Error", "Limit", "Result")
    print_table("Values and gradients against the reference", columns, rows)
    for check in checks:
        if check.failure:
            results.print(f"{check.op} on {check.device}, {check.backend}, {check.dtype}: {check.failure}")
    passed = sum(check.ok for check in checks)
    results.print(f"{passed} of {len(checks)} checks passed.")
    return passed == len(checks)
