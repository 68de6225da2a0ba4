import pytest

from harness.bisect.layout import excludes, find_packages, torch_pin, torch_pin_in_source


@pytest.mark.parametrize(
    ("files", "named", "found"),
    [
        ("composer/__init__.py tests/__init__.py setup.py docker/build.py README.md", [], {"composer": "."}),
        ("src/toy/__init__.py src/extra.py conftest.py test_it.py", [], {"toy": "src", "extra": "src"}),
        ("toy.py logging.py my-script.py", [], {"toy": "."}),
        ("src/space/part/core.py docs/conf.py", [], {"space": "src"}),
        ("toy/__init__.py space/core.py", ["space"], {"space": "."}),
        ("toy/__init__.py", ["absent"], {}),
    ],
)
def test_packages_of_a_tree(files, named, found):
    assert find_packages(files.split(), ["src", "."], named) == found


@pytest.mark.parametrize(
    ("name", "text", "pin"),
    [
        (
            "setup.py",
            "install_requires = [\n 'torchvision>=0.1',\n 'torch>=2.2.0,<2.4.1',\n]",
            ">=2.2.0,<2.4.1",
        ),
        ("setup.py", "install_requires=[\n # 'torch<1',\n 'pytorch>1', 'torch == 2.7.*']", "==2.7.*"),
        ("setup.py", "install_requires = ['torch']", None),
        ("setup.cfg", "[options]\ninstall_requires =\n    torch>=2\n    numpy\n", ">=2"),
        ("pyproject.toml", 'requires = ["torch>=1"]\n[project]\ndependencies = ["torch~=2.6"]', "~=2.6"),
        ("requirements.txt", "numpy\ntorch<2.5\n", "<2.5"),
    ],
)
def test_torch_pin_of_a_source_tree(tmp_path, name, text, pin):
    (tmp_path / name).write_text(text)
    assert torch_pin_in_source(tmp_path) == pin


def test_torch_pin_of_a_release_ignores_extras():
    assert torch_pin(["?", "torch<1; extra == 'old'", "torchvision<1", "torch (<3,>=2)"]) == ">=2,<3"


@pytest.mark.parametrize(
    ("pin", "torch", "excluded"),
    [
        ("<2.7.1", "2.13.0+cpu", True),
        ("==2.7.0", "2.7.0+cu126", False),
        (">=2.6", "2.8.0.dev20250101", False),
        (None, "2.7.0", False),
        ("<2", None, False),
    ],
)
def test_pin_excludes(pin, torch, excluded):
    assert excludes(pin, torch) == excluded
