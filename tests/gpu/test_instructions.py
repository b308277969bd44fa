"""Single instructions, against values worked out from the PTX manual."""

import cupy
import numpy as np
import pytest

from sfda_numba._cuda import jit

pytestmark = pytest.mark.gpu

_KERNEL = """
.version 8.0
.target sm_80
.address_size 64
.const .align 4 .u32 table[3] = {5, 6, -7};
.visible .entry single(.param .u64 out)
{
    .reg .b32 r; .reg .b16 h; .reg .b64 d, address; .reg .pred p;
    CODE;
    ld.param.u64 address, [out];
    st.u32 [address], r;
    ret;
}
"""
_HIGH, _BOOL, _HALF = "; mov.b64 {_, r}, d", "; selp.u32 r, 1, 0, p", "; cvt.u32.u16 r, h"
_CASES = {
    "bfe.s32 r, 0xF50, 4, 8": -11,
    "bfe.u32 r, 0xF0000000, 28, 8": 15,
    "bfi.b32 r, 0xABC, 0x11111111, 8, 8": 0x1111BC11,
    "clz.b32 r, 0": 32,
    "shr.s32 r, -8, 40": -1,
    "shl.b32 r, 1, 32": 0,
    "div.s32 r, -7, 2": -3,
    "rem.s32 r, -7, 2": -1,
    "max.u32 r, -1, 1": -1,
    "mul.hi.u32 r, -1, -1": -2,
    "mul.hi.s64 d, -1, 5" + _HIGH: -1,
    "mad.wide.u32 d, -1, 4, 4" + _HIGH: 4,
    "add.cc.u32 r, -1, 1; addc.u32 r, 5, 0": 6,
    "sub.cc.u32 r, 0, 1; subc.u32 r, 5, 0": 4,
    "setp.lt.f32 p, 0f7FC00000, 0f00000000" + _BOOL: 0,
    "setp.ltu.f32 p, 0f7FC00000, 0f00000000" + _BOOL: 1,
    "fma.rn.f32 r, 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,
    "add.rz.f32 r, 0f3F800000, 0f80000001": 0x3F7FFFFF,
    "add.rm.f64 d, 0d3FF0000000000000, 0d8000000000000001" + _HIGH: 0x3FEFFFFF,
    "mul.rz.f32 r, 0f7F000000, 0f7F000000": 0x7F7FFFFF,
    "mul.ftz.f32 r, 0f00800000, 0f3F000000": 0,
    "div.rz.f32 r, 0f3F800000, 0f40400000": 0x3EAAAAAA,
    "min.f32 r, 0f7FC00000, 0f3F800000": 0x3F800000,
    "copysign.f32 r, 0f80000000, 0f3F800000": 0xBF800000,
    "cvt.rni.s32.f32 r, 0f40200000": 2,
    "cvt.rmi.s32.f32 r, 0fBE000000": -1,
    "cvt.rzi.s32.f32 r, 0f7F800000": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 r, 0fBF800000": 0,
    "cvt.rn.f32.s64 r, 0x4000004000000001": 0x5E800001,
    "cvt.sat.f32.f32 r, 0f40000000": 0x3F800000,
    "cvt.rn.bf16x2.f32 r, 0f3F808000, 0f3F818000": 0x3F803F82,
    "cvt.rz.f16.f32 h, 0f7F000000" + _HALF: 0x7BFF,
    "ld.const.u32 r, [table+8]": -7,
}


@pytest.mark.parametrize(("code", "expected"), _CASES.items())
def test_instruction(tmp_path, code, expected):
    source, target = tmp_path / "single.ptx", tmp_path / "single.sm.cubin"
    source.write_text(_KERNEL.replace("CODE", code))
    target.write_bytes(jit.assemble(source, jit.card().capability)[0])
    out = cupy.zeros(1, np.uint32)
    cupy.RawModule(path=str(target)).get_function("single")((1,), (1,), (out,))
    assert hex(out.item()) == hex(expected % 2**32)
