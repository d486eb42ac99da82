"""Compiles LLVM IR with ROCm's own optimiser and code generator, which users' builds run and the pinned clang is not.

AMD's `rocm-llvm-python` wheels hold that LLVM as a library, with no clang. Run as a module, this reads IR and prints
assembly; a process holds one LLVM, and a fatal error ends it.
"""

import argparse
import ctypes
import re
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

# Hints that the pinned clang writes and older LLVMs cannot parse. Their optimisers infer what they can again.
_NEWER_HINTS = re.compile(rb" (nocreateundeforpoison|dead_on_return|captures\([^)]*\))")
_TRIPLE = b"amdgcn-amd-amdhsa"
_O3, _PIC, _DEFAULT_CODE_MODEL, _ASSEMBLY = 3, 2, 0, 0  # from llvm-c/TargetMachine.h


def compile_ir(library: str, ir: bytes, architecture: str) -> bytes:
    llvm = ctypes.CDLL(library)

    def pointer(function: str, *arguments: Any) -> c_void_p:
        call = llvm[function]
        call.restype = c_void_p
        return c_void_p(call(*arguments))

    def result(function: str, *arguments: Any, is_message_last: bool = True) -> c_void_p:
        value, message = c_void_p(), c_char_p()
        outputs = (byref(value), byref(message)) if is_message_last else (byref(message), byref(value))
        if llvm[function](*arguments, *outputs):
            raise RuntimeError(f"{function}: {(message.value or b'').decode()}")
        return value

    for part in ("TargetInfos", "Targets", "TargetMCs", "AsmPrinters", "AsmParsers"):
        llvm[f"LLVMInitializeAll{part}"]()
    # As in CMakeLists.txt. The pass builder's own switch would not do: "default<O3>" overrides it.
    llvm.LLVMParseCommandLineOptions(2, (c_char_p * 2)(b"llvm", b"-vectorize-slp=false"), None)
    target = result("LLVMGetTargetFromTriple", _TRIPLE)
    settings = architecture.encode(), b"", _O3, _PIC, _DEFAULT_CODE_MODEL
    machine = pointer("LLVMCreateTargetMachine", target, _TRIPLE, *settings)

    ir = _NEWER_HINTS.sub(b"", ir)
    text = pointer("LLVMCreateMemoryBufferWithMemoryRangeCopy", ir, c_size_t(len(ir)), b"input")
    module = result("LLVMParseIRInContext", pointer("LLVMContextCreate"), text)
    llvm.LLVMSetModuleDataLayout(module, pointer("LLVMCreateTargetDataLayout", machine))
    options = pointer("LLVMCreatePassBuilderOptions")
    if error := pointer("LLVMRunPasses", module, b"default<O3>", machine, options):
        raise RuntimeError(ctypes.string_at(pointer("LLVMGetErrorMessage", error)).decode())
    output = result("LLVMTargetMachineEmitToMemoryBuffer", machine, module, _ASSEMBLY, is_message_last=False)
    return ctypes.string_at(pointer("LLVMGetBufferStart", output), llvm.LLVMGetBufferSize(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.machine_code.rocm_llvm", description=__doc__)
    parser.add_argument("library", help="the path of librocmllvm.so")
    parser.add_argument("architecture", help="such as gfx942")
    given = parser.parse_args()
    sys.stdout.buffer.write(compile_ir(given.library, sys.stdin.buffer.read(), given.architecture))
