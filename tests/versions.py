"""For tests whose peer or oracle differs in the old releases that `make test-oldest` installs."""

from importlib import metadata

from packaging.version import Version


def is_older(package, version):
    return Version(metadata.version(package)) < Version(version)
