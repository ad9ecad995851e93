"""Flags, variables, and the memory that a container allows."""

import pytest

from mlxrunner.memory import container_headroom
from mlxrunner.settings import Settings, size


@pytest.mark.parametrize(
    ("text", "value"), [("8G", 8 << 30), (" 1.5 gib", 3 << 29), ("512MB", 512_000_000), ("77", 77)]
)
def test_sizes(text, value):
    assert size(text) == value


def test_a_flag_beats_its_variable_and_both_reach_a_child(monkeypatch):
    monkeypatch.setenv("MLXRUNNER_PARALLEL", "3")
    monkeypatch.setenv("MLXRUNNER_NO_DRAFTING", "yes")
    settings = Settings.resolve({"parallel": 5, "memory": 1000})
    assert settings == Settings(parallel=5, memory=1000, no_drafting=True)
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.resolve({}) == settings


def test_the_limit_of_an_enclosing_control_group_counts(tmp_path):
    for group, limit in (("pod", "1000"), ("pod/runner", "max")):
        (tmp_path / group).mkdir()
        for name, text in (("max", limit), ("current", "700"), ("stat", "anon 500\ninactive_file 200\n")):
            (tmp_path / group / f"memory.{name}").write_text(text)
    (tmp_path / "membership").write_text("0::/pod/runner\n")
    assert container_headroom(tmp_path, tmp_path / "membership") == [500]
