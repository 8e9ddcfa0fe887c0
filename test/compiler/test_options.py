"""Each of Triton's options has its effect, or warns once that it has none."""

import dataclasses
import warnings

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.launching import add_source, new_add, operands
from tegula.backends.interface import INERT_OPTIONS, Options
from tegula.errors import NoEffectWarning


@pytest.fixture
def warned(monkeypatch):
    monkeypatch.setattr(tegula.errors, "_warned", set())
    monkeypatch.setattr(tegula.settings, "target", "interpret")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is NoEffectWarning]


def test_tritons_defaults_are_accepted_in_silence(warned):
    from triton.backends.nvidia.compiler import CUDAOptions

    defaults = {field.name: field.default for field in dataclasses.fields(CUDAOptions)}
    new_add()[(2,)](*operands(), 32, 16, **defaults, num_consumer_groups=0, cluster_dims=[1, 1, 1])
    assert warned() == []


def test_an_option_with_no_effect_warns_once(warned):
    add = new_add()
    plain = add[(2,)](*operands(), 32, 16)
    for value in (7, 8):
        assert add[(2,)](*operands(), 32, 16, **dict.fromkeys(INERT_OPTIONS, value)) is plain
    assert sorted(warned()) == sorted(f"the option {name} has no effect in Tegula" for name in INERT_OPTIONS)


def test_loop_hints_warn_once_and_parameters_never(warned):
    @tegula.jit
    def count(out, warp_size, HINT: tl.constexpr):
        for i in tl.range(4, warp_specialize=HINT, disable_licm=HINT, disallow_acc_multi_buffer=True):
            for j in tl.range(2, warp_specialize=HINT):
                tl.store(out + 2 * i + j, warp_size)

    out = np.zeros(8, np.int32)
    count[(1,)](out, warp_size=64, HINT=False)
    assert warned() == []
    with warnings.catch_warnings(action="error"), pytest.raises(NoEffectWarning):
        count[(1,)](out, warp_size=5, HINT=True)
    count[(1,)](out, warp_size=5, HINT=True)
    assert [each.split()[3] for each in warned()] == ["disable_licm"] and all(out == 5)


def test_the_precision_of_a_dot(monkeypatch):
    @tegula.jit
    def total(x, ALLOW: tl.constexpr = None, PRECISION: tl.constexpr = None):
        tile, ones = tl.load(x + tl.zeros((16, 16), tl.int32)), tl.full((16, 16), 1, tl.float32)
        tl.store(x, tl.max(tl.dot(tile, ones, allow_tf32=ALLOW, input_precision=PRECISION)))

    def is_exact(**options):
        total[(1,)](x := np.float32([1 + 2**-12]), **options)
        return x[0] == 16 + 2**-8

    monkeypatch.setattr(tegula.settings, "target", "sim:sm_80")
    assert not is_exact() and is_exact(allowed_dot_input_precisions=("ieee",))
    monkeypatch.setattr(tegula.settings, "fp32_default", "IEEE")
    assert is_exact() and is_exact(ALLOW=True) and not is_exact(PRECISION="tf32")
    monkeypatch.setattr(tegula.settings, "fp32_default", "exact")
    with pytest.raises(tegula.SettingError, match="fp32_default must be one of"):
        is_exact()


def test_libdevice_flushes_denormals_only_when_asked(monkeypatch):
    @tegula.jit
    def floor(x):
        tl.store(x, tl.extra.libdevice.floor(tl.load(x)))

    monkeypatch.setattr(tegula.settings, "target", "sim:sm_80")
    for flushes in (None, True):
        floor[(1,)](x := np.float32([-(2**-140)]), enable_reflect_ftz=flushes)
        assert x[0] == (0 if flushes else -1)


def test_exp2_keeps_denormals_if_flushing_is_declined(monkeypatch):
    @tegula.jit
    def power(x):
        tl.store(x, tl.exp2(tl.load(x)))

    monkeypatch.setattr(tegula.settings, "target", "sim:sm_80")
    for flushes in (None, True, False):
        power[(1,)](x := np.float32([-140]), enable_reflect_ftz=flushes)
        assert x[0] == (2**-140 if flushes is False else 0)


def test_debug_can_leave_overflow_unchecked(target):
    @tegula.jit
    def double(x):
        tl.store(x, tl.load(x) * 2)

    double[(1,)](x := np.int32([2**30]), debug=True, sanitize_overflow=False)
    assert x[0] == -(2**31)
    with pytest.raises(tegula.KernelFault, match="overflow"):
        double[(1,)](x, debug=True)


def test_settings_reach_ptxas(monkeypatch):
    optimised = tegula.compile(add_source(), "cuda:sm_80")
    monkeypatch.setattr(tegula.settings, "ptx_options", "--warning-as-error")
    monkeypatch.setattr(tegula.settings, "disable_ptxas_opt", True)
    plain = tegula.compile(add_source(), "cuda:sm_80", Options.resolve({}))
    assert plain.metadata.ptx_options == "--warning-as-error --opt-level=0"
    assert len(plain.asm["cubin"]) > len(optimised.asm["cubin"])
