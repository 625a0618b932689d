"""The examples in the docs, and the tutorials, run."""

import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torchrl_ext

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def run(arguments, directory):
    result = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", torchrl_ext.__all__)
def test_help_shows_and_explains_each_argument(name):
    value = getattr(torchrl_ext, name)
    text = f"{inspect.getdoc(value)} {value.__init__.__doc__}"
    parameters = inspect.signature(value).parameters.values()
    assert not any(own.kind is own.VAR_POSITIONAL for own in parameters)
    assert [own.name for own in parameters if own.kind is not own.VAR_KEYWORD and own.name not in text] == []


@pytest.mark.parametrize("tutorial", sorted(ROOT.glob("tutorials/[0-9]*.py")), ids=lambda path: path.stem)
def test_tutorial(tutorial, tmp_path):
    if "ray" in tutorial.stem:
        pytest.importorskip("ray")
    run([tutorial, "--short", "--out", tmp_path], tmp_path)
    assert list(tmp_path.rglob("*.png"))


def test_without_the_extras_the_package_works_and_names_them(tmp_path):
    program = """
        import multiprocessing, sys, threading
        sys.modules.update(dict.fromkeys(["gymnasium", "matplotlib", "ray"]))  # as if they were not installed
        from torchrl_ext import MultiSyncCollector
        from torchrl.envs import PendulumEnv
        assert threading.active_count() == 1 and not multiprocessing.active_children()
        collector = MultiSyncCollector([PendulumEnv], frames_per_batch=4, backend="inline")
        assert collector.next().shape == (1, 4)
        on_ray = lambda: MultiSyncCollector([PendulumEnv], frames_per_batch=4, backend="ray")
        for extra, use in (("plot", collector.plot_timeline), ("ray", on_ray)):
            try:
                use()
                sys.exit("no error")
            except ImportError as error:
                assert f"torchrl_ext[{extra}]" in str(error), error
    """
    run(["-c", textwrap.dedent(program)], tmp_path)
