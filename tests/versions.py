"""For tests whose peer or oracle differs in the old releases that `make test-oldest` installs."""

from importlib import metadata
from importlib.util import find_spec

import pytest
from packaging.version import Version


def is_older(package, version):
    return Version(metadata.version(package)) < Version(version)


def skip_without_idefics3_images():
    if is_older("transformers", "5.27"):
        pytest.importorskip("torchvision", reason="older releases of transformers need it for Idefics3's processor")


def can_import(path):
    """Whether a dotted path of ours has its library here. torchtitan needs a newer torch than the oldest."""
    return ".torchtitan" not in path or find_spec("torchtitan") is not None
