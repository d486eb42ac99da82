import pytest

from tools import rocm_toolchain


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """The installers that ran. Stand-ins leave the folders that the real ones would."""
    ran = []

    def run(*command):
        ran.append("pip" if "pip" in command else "conda")
        folder = command[command.index("--target" if "pip" in command else "-p") + 1]
        (folder / ("triton/backends/amd/include/hip" if "pip" in command else "lib/amdgcn")).mkdir(parents=True)

    monkeypatch.setattr(rocm_toolchain, "_run", run)
    monkeypatch.setattr(rocm_toolchain, "DEBIAN_PACKAGES", {})
    monkeypatch.setattr(rocm_toolchain.shutil, "which", lambda name: name)
    return ran


def test_a_second_run_does_nothing_and_a_new_pin_reinstalls(commands, tmp_path, monkeypatch):
    prefix = tmp_path / "rocm"
    assert not rocm_toolchain.is_installed(prefix)
    rocm_toolchain.install(prefix)
    rocm_toolchain.install(prefix)
    assert commands == ["conda", "pip"]
    assert rocm_toolchain.is_installed(prefix)
    monkeypatch.setattr(rocm_toolchain, "CONDA_PACKAGES", ("hip-runtime-amd=7",))
    rocm_toolchain.install(prefix)
    assert commands == ["conda", "pip"] * 2


def test_triton_installs_alone_and_the_rest_can_follow(commands, tmp_path):
    prefix = tmp_path / "rocm"
    assert rocm_toolchain.install_triton(prefix) == rocm_toolchain.install_triton(prefix)
    assert commands == ["pip"]
    rocm_toolchain.install(prefix)
    assert rocm_toolchain.is_installed(prefix)


def test_a_folder_that_is_not_ours_is_left_alone(commands, tmp_path):
    theirs = tmp_path / "rocm" / "theirs"
    theirs.parent.mkdir()
    theirs.touch()
    with pytest.raises(rocm_toolchain.ToolchainError, match="choose another prefix"):
        rocm_toolchain.install(theirs.parent)
    assert theirs.exists()
    assert commands == []


def test_a_missing_installer_is_named(commands, tmp_path, monkeypatch):
    monkeypatch.setattr(rocm_toolchain.shutil, "which", lambda name: None)
    with pytest.raises(rocm_toolchain.ToolchainError, match="install micromamba"):
        rocm_toolchain.install(tmp_path / "rocm")
