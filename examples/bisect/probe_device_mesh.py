"""A probe: which Composer stopped accepting a `device_mesh`? docs/bisecting.md has the commands."""

from composer.utils import FSDPConfig


def test_device_mesh_is_accepted():
    assert FSDPConfig(device_mesh=[2, 2]).device_mesh == [2, 2]
