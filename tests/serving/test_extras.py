import sys

import pytest

from fastdecode.serving import extras


@pytest.mark.parametrize(
    ("version", "message"),
    [((3, 14), r'clone: pip install "\.\[ray\]"'), ((3, 15), r"Ray has no build for Python 3\.15\. Use Python 3\.14")],
)
def test_a_missing_ray_is_explained(monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(ImportError, match=message):
        extras.require_extra("ray", "ray")
