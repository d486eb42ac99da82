import subprocess

import pytest

from tools.machine_code import abi


def library(folder, name, source, *flags):
    path = folder / f"lib{name}.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path, *flags], input=source, text=True, check=True)
    return path


@pytest.mark.parametrize(
    ("declaration", "call", "faults"),
    [
        ('extern "C" void aoti_torch_get_dim(), torch_delete_list();', "aoti_torch_get_dim(); torch_delete_list()", []),
        ("", "throw 1", []),
        ("namespace c10 { void warn(); }", "c10::warn()", ["libours.so needs the symbol _ZN3c104warnEv"]),
        ('extern "C" [[gnu::weak]] void Py_Exit();', "Py_Exit()", ["libours.so needs the symbol Py_Exit"]),
    ],
)
def test_only_torchs_c_symbols_and_the_runtimes_are_allowed(tmp_path, declaration, call, faults):
    assert abi.find_faults(library(tmp_path, "ours", f"{declaration} void use() {{ {call}; }}")) == faults


def test_a_link_to_another_of_torchs_libraries_is_a_fault(tmp_path):
    library(tmp_path, "c10", "")
    ours = library(tmp_path, "ours", "", f"-L{tmp_path}", "-Wl,--no-as-needed", "-lc10")
    assert abi.find_faults(ours) == ["libours.so links to libc10.so"]
