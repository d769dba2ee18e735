import shutil
import subprocess
from dataclasses import replace

import pytest

import tilewright as tw
from tests.support import ROOT
from tilewright.runtime.cuda import ptx
from tilewright.runtime.files import fill_template
from tilewright.runtime.target_names import resolve_target

BINARY = b""".version 7.8
.target sm_90, texmode_independent
.address_size 64
.entry k(.param .u64 .ptr .global .align 4 out) .reqntid 64, 1, 1 {
    .reg .b32 %r<3>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [out];
    mov.b32 %r1, %envreg0;
    mov.b32 %r2, %envreg3;
    st.global.v2.u32 [%rd1], {%r1, %r2};
    ret;
}
\0\0"""


def test_what_only_opencl_provides_is_replaced():
    text = ptx.for_cuda(BINARY)
    assert ".target sm_90\n" in text and "%r1, 0;" in text and text.endswith("}\n")
    assert "%r2, %ctaid.y;" in text  # a literal would let the optimiser see through the guards against its faults


def test_unoptimised_code_may_read_every_dimension():
    assert "%envreg" not in ptx.for_cuda(BINARY.replace(b"envreg0", b"envreg2").replace(b"envreg3", b"envreg5"))


@pytest.mark.parametrize(
    ("binary", "message"), [(BINARY.replace(b"envreg3", b"envreg30"), "reads %envreg30"), (b"\x7fELF\xff", "no PTX")]
)
def test_a_binary_that_is_not_understood_is_refused(binary, message):
    with pytest.raises(tw.Error, match=message):
        ptx.for_cuda(binary)


def test_without_nvidias_opencl_the_error_says_what_to_install(fake):

    with pytest.raises(tw.Error, match="libnvidia-opencl.so.1 of the driver"):
        ptx._binary("", replace(resolve_target("cuda"), nvidia_capability=11))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas comes with the CUDA toolkit")
def test_nvidias_assembler_accepts_it(tmp_path):
    helpers = [fill_template(ROOT / "runtime" / "cuda" / "helpers.ptx", bits=bits) for bits in (8, 64)]
    for text in ptx.for_cuda(BINARY), *helpers:
        (tmp_path / "k.ptx").write_text(text)
        subprocess.run(["ptxas", "-arch", "sm_90", "k.ptx"], cwd=tmp_path, check=True)
