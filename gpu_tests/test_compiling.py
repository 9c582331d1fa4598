"""Every kernel compiles to machine code for four generations of cards. This needs no GPU."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import screenfit
from screenfit._backend.tails import _log_gamma_series
from screenfit._data.levels import OrderedColumns, _heavy_runs

cupy = pytest.importorskip("cupy", reason="this needs CuPy and NVRTC")
FOLDER = Path(screenfit.__file__).parent / "_backend" / "cuda"
MODULES = {
    path.stem: import_module(f"screenfit._backend.cuda.{path.stem}") for path in FOLDER.glob("*.py")
}


def raw_kernels(capability):
    """Sources, with values for their macros."""
    counts, gram, transposing = MODULES["counts"], MODULES["gram"], MODULES["tensor_cores"]
    sums = {"TEAM": gram.TEAM, "SIZE": 4, "RESPONSES": 1, "WEIGHTED": 1}
    yield counts._source(np.dtype("i1"), 3, 2, aligned=False), {}
    yield counts._source(np.dtype("f4"), 3, 2, aligned=True), {}
    yield gram.SUMS, sums
    yield MODULES["packed"]._COUNT, {"CLASSES": 2}
    yield transposing._TRANSPOSE + MODULES["permutations"]._MATCHES, {"T": "float"}
    yield transposing._TRANSPOSE + MODULES["int8_scan"]._FILLED, {"T": "signed char"}
    if capability >= 80:  # older cards take the portable sums
        scan = MODULES["scan"]
        shape = {"WARPS": scan.WARPS, "CHUNK": scan.CHUNK_ROWS, "TILES": scan.MAX_TILES}
        yield scan._SUMS, {"T": "float", **shape}


def elementwise_kernels():
    """Each one's code in a function of its own, since CuPy's wrapper needs a device."""
    members = (one for module in MODULES.values() for one in vars(module).values())
    for kernel in {one for one in members if isinstance(one, cupy.ElementwiseKernel)}:
        parameters = (
            f"{'int' if one.dtype is None else one.ctype}{'*' if one.raw else '&'} {one.name}"
            for one in (*kernel.in_params, *kernel.out_params)
        )
        head = f"__global__ void kernel(long long i, {', '.join(parameters)})"
        yield f"{kernel.preamble} {head} {{ {kernel.operation} }}", {}


def fused_kernels():
    """Two that between them have searches, lookups, special functions and whole-number division."""
    from screenfit._backend.cuda.traced.kernel import Slot, _compile

    def slot(number, dtype, shape=(1,), is_lookup=False):
        return Slot(number, np.dtype(dtype), shape, range(0 if is_lookup else 1), is_lookup)

    ordered = OrderedColumns(slot(0, "f4", is_lookup=True), slot(1, "i8"), slot(2, "i8"))
    tail = slot(0, "f8"), slot(1, "f8"), slot(2, "f8", (3, 1), True), 0
    for formula, arguments in (_heavy_runs, (ordered, 4)), (_log_gamma_series, tail):
        yield _compile(formula.__wrapped__, -1, None, arguments).compiled.code, {}


@pytest.mark.parametrize("capability", [75, 86, 90, 120])
def test_every_kernel_compiles(capability):
    from cupy_backends.cuda.libs import nvrtc

    if capability not in nvrtc.getSupportedArchs():
        pytest.skip("this NVRTC does not know that card")
    for source, macros in (*raw_kernels(capability), *elementwise_kernels(), *fused_kernels()):
        defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        program = nvrtc.createProgram(defines + source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, [f"-arch=sm_{capability}"])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert nvrtc.getCUBIN(program)


def test_no_raw_kernel_is_left_out():
    def names(sources):
        return {
            name for one in sources for name in re.findall(r"__global__ [^\n]*?(\w+)\(\s*[Lc]", one)
        }

    written = names(path.read_text(encoding="utf-8") for path in FOLDER.glob("*.py"))
    assert len(written) > 5
    assert written == names(source for source, _ in raw_kernels(90))
