"""The versions of installed packages. Outrider itself may run from a checkout that was never installed."""

from importlib import metadata


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
