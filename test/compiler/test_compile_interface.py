import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.launching import SIGNATURE, add_source, aligned, hooked, new_add, operands
from tegula import backends, hooks, ir, settings
from tegula.backends.cpu.passes import before_lowering
from tegula.backends.interpreter import InterpreterBackend
from tegula.backends.nvidia.passes import to_tilegpu
from tegula.compiler import ASTSource, IRSource
from tegula.passes import prepare
from tegula.passes.pipelines import Pass


def result_of(kernel):
    """32 is for x + y, and 60 for x * y."""
    x, y, out = operands()
    kernel[(2,)](x, y, out, 32)
    return out[30]


def multiplying(text):
    return text.replace("arith.addf", "arith.mulf").replace("fadd", "fmul")


@pytest.mark.parametrize("where", ["cpu", "interpret", SimpleNamespace(backend="cpu", arch=0)], ids=str)
def test_a_compiled_kernel_launches_directly(where):
    kernel = tegula.compile(add_source(), where)
    for call in (lambda x, y, out: (x, y, out, 31), lambda x, y, out: (x, y, out, 31, 16)) * 2:
        x, y, out = operands()
        kernel[lambda meta: (tegula.cdiv(meta["n"], meta["BLOCK"]),)](*call(x, y, out))
        np.testing.assert_array_equal(out, [*(x + y)[:31], 0])


def test_inductor_s_calling_convention_survives_its_pickling():
    made, events = tegula.compile(add_source()), []
    kernel = tegula.compiler.CompiledKernel.__new__(tegula.compiler.CompiledKernel)
    vars(kernel).update(pickle.loads(pickle.dumps(vars(made) | {"run": None, "function": None})))
    kernel._init_handles()
    x, y, out = operands()
    kernel.run(
        2, 1, 1, 0, kernel.function, kernel.packed_metadata, "info", events.append, None, x, y, out, 32, 16
    )
    np.testing.assert_array_equal(out, x + y)
    assert events == ["info"] and kernel.metadata.num_warps == 4 and kernel.asm["ttir"] == kernel.asm["tile"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda a: {"x": aligned(32, np.float16)}, "`x` .* array of fp16"),
        (lambda a: {"x": aligned(32, offset=1)}, "`x` .* not aligned to 16"),
        (lambda a: {"n": 17}, "`n` .* multiples of 16"),
        (lambda a: {"n": 2**31}, "`n` .* does not fit in int32"),
        (lambda a: {"n": 32.0}, "`n` .* does not fit"),
        (lambda a: {"n": a["x"]}, "`n` .* compiled for i32"),
        (lambda a: {"BLOCK": 8}, "`BLOCK` .* compiled for 16"),
        (lambda a: {"num_warps": 8}, "num_warps is 8"),
        (lambda a: {"m": 8}, "no parameter `m`"),
    ],
)
def test_a_direct_launch_keeps_to_the_specialisation(change, reason):
    arguments = dict(zip(SIGNATURE, (*operands(), 32), strict=True))
    kernel = new_add().specialize(**arguments, BLOCK=16)
    kernel[(2,)](**arguments), kernel[(2,)](**arguments | {"y": arguments["x"]})
    with pytest.raises(tegula.ArgumentError, match=reason):
        kernel[(2,)](**arguments | change(arguments))


def test_a_direct_launch_checks_ones_and_other_multiples():
    arrays = operands(64)
    for_one = new_add().specialize(*arrays, 1, 16)
    for_32 = tegula.compile(add_source(attrs={"n": [["tt.divisibility", 32]]}))
    for kernel, good, bad in [(for_one, 1, 2), (for_32, 64, 48)]:
        kernel[(4,)](*arrays, good), kernel[(4,)](*arrays, good)
        with pytest.raises(tegula.ArgumentError, match=f"`n` of add_function is {bad}"):
            kernel[(4,)](*arrays, bad)


def test_constants_in_the_middle_may_be_left_out():
    @tegula.jit
    def fill(VALUE: tl.constexpr, out, more):
        tl.store(out, VALUE + more)

    kernel = tegula.compile(ASTSource(fill, {"out": "*i32", "more": "i32"}, {(0,): 7}))
    out = aligned(1, np.int32)
    for more, args in enumerate([(out,), (7, out)] * 2):
        kernel[(1,)](*args, more)
        assert out[0] == 7 + more


def test_a_signature_can_name_a_tensor_descriptor():
    @tegula.jit
    def copy(source, out):
        tl.store(out + tl.arange(0, 8), tl.reshape(source.load([2, 0]), [8]))

    kernel = tegula.compile(ASTSource(copy, {"source": "tensordesc<fp32[2, 4]>", "out": "*fp32"}))
    x, _, out = operands()
    kernel[(1,)](tegula.TensorDescriptor.from_tensor(x.reshape(8, 4), [2, 4]), out)
    np.testing.assert_array_equal(out[:8], x[8:16])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: ASTSource(print, {}), "takes a @jit function"),
        (lambda: ASTSource(new_add(), SIGNATURE), "`BLOCK` .* needs a type"),
        (lambda: ASTSource(new_add(), SIGNATURE | {"z": "i32"}), "no parameter `z`"),
        (lambda: ASTSource(new_add(), SIGNATURE | {"x": "*f32"}), "unknown type"),
        (lambda: ASTSource(new_add(), SIGNATURE, {(9,): 1}), "no parameter at position"),
        (lambda: add_source(attrs={"n": [["tt.divisibility", 0]]}), "multiple of 0"),
        (lambda: tegula.compile(new_add()), "compile takes"),
        (lambda: tegula.compile(add_source(), "tpu"), "unknown target"),
        (lambda: tegula.compile(add_source(), 90), "a target is text"),
        (lambda: tegula.compile(add_source(), options={"warps": 2}), "unknown option"),
        (lambda: tegula.compile("missing.tile"), "cannot read"),
    ],
)
def test_bad_input_to_compile(make, reason):
    with pytest.raises(tegula.TegulaError, match=reason):
        make()


@pytest.mark.parametrize("stage", ["tile", "vector", "llvm", "object"])
def test_compiling_starts_at_any_stage(stage, tmp_path):
    tegula.compile(add_source()).dump(tmp_path)
    path = tmp_path / f"add_function.{stage}"
    assert result_of(tegula.compile(path)) == 32
    if stage != "object":
        path.write_text(multiplying(path.read_text()))
        assert result_of(tegula.compile(IRSource(path))) == 60


def test_tile_ir_describes_its_own_parameters(tmp_path, target):
    path = tmp_path / "alone.ttir"
    text = multiplying(tegula.compile(add_source(), "interpret").asm["tile"])
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert result_of(tegula.compile(str(path), target)) == 60


def test_a_later_stage_is_for_one_target_and_must_load(tmp_path):
    tegula.compile(add_source()).dump(tmp_path)
    with pytest.raises(tegula.SettingError, match="is for cpu, not cuda:sm_90"):
        tegula.compile(tmp_path / "add_function.llvm", "cuda:sm_90")
    (tmp_path / "add_function.object").write_bytes(b"junk")
    with pytest.raises(tegula.LaunchError, match="cannot load the code of add_function"):
        result_of(tegula.compile(tmp_path / "add_function.object"))


def test_a_later_stage_needs_a_description(tmp_path):
    original, path = tegula.compile(add_source()), tmp_path / "edited.llir"
    path.write_text(multiplying(original.asm["llvm"]))
    with pytest.raises(tegula.CompilationError, match="like=kernel"):
        tegula.compile(path)
    assert result_of(tegula.compile(IRSource(path, like=original))) == 60


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("k.tile", "func.func @k(", "expected"),
        ("k.tile", "", "no function"),
        ("k.tile", "func.func @k(%a: tensor<4xf32>) { return }", "a number or a pointer"),
        ("k.tile", "func.func @k() { return }", "must keep its parameters"),
        ("k.llvm", "define nonsense", "k.llvm failed at the `object` stage"),
        ("k.ptx", "", "must be a stage of cpu"),
    ],
)
def test_bad_ir_is_the_user_s_error(name, text, reason, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises((tegula.CompilationError, tegula.SettingError), match=reason):
        if "number" in reason:
            IRSource(tmp_path / name)
        tegula.compile(add_source(), options={"ir_override": tmp_path / name})


@pytest.mark.parametrize("stage", ["tile", "vector", "llvm"])
def test_a_dumped_stage_can_be_edited_and_put_back(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "dump_dir", str(tmp_path))
    tegula.compile(add_source())
    monkeypatch.setattr(settings, "dump_dir", None)
    (folder,) = tmp_path.iterdir()
    files = [path for path in folder.iterdir() if path.name != "passes"]
    assert {path.suffix for path in files} == {".tile", ".vector", ".llvm", ".object", ".json"}
    for path in files:
        path.write_text(multiplying(path.read_text())) if path.suffix == f".{stage}" else path.unlink()

    override = {"ir_override": folder / f"add_function.{stage}"}
    assert result_of(tegula.compile(add_source(), options=override)) == 60
    monkeypatch.setattr(settings, "override_dir", str(tmp_path))
    assert result_of(tegula.compile(add_source())) == 60
    monkeypatch.setattr(settings, "override_dir", None)
    assert result_of(tegula.compile(add_source())) == 32


@pytest.mark.parametrize(("compiled_for", "own"), [("cpu", before_lowering), ("cuda:sm_80", to_tilegpu)])
def test_a_dump_holds_the_ir_after_each_pass_even_of_a_cached_kernel(
    compiled_for, own, tmp_path, monkeypatch
):
    tegula.compile(add_source(), compiled_for)
    monkeypatch.setattr(settings, "dump_dir", str(tmp_path))
    kernel = tegula.compile(add_source(), compiled_for)
    dumps = sorted(tmp_path.glob("*/passes/*"))
    assert [path.stem[3:] for path in dumps] == [each.name for each in (*prepare.passes, *own.passes)]
    assert dumps[len(prepare.passes) - 1].read_text() == "// After simplify.\n" + kernel.asm["tile"]


def test_a_pass_that_leaves_invalid_ir_is_named(empty_cache, tmp_path, monkeypatch):
    def drop_the_return(module):
        ir.kernel_of(module).end.erase()

    monkeypatch.setattr(prepare, "passes", (Pass(drop_the_return), *prepare.passes))
    monkeypatch.setattr(settings, "dump_dir", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(tegula.errors.InternalError, match="in the pass `drop-the-return`"):
        tegula.compile(add_source())
    assert [path.name for path in tmp_path.glob("*/passes/*")] == ["01-drop-the-return.mlir"]


def test_a_hook_edits_the_stages_without_touching_the_cache():
    def edit(stages, target, options):
        lower = stages["llvm"]
        stages["llvm"] = lambda module, metadata: multiplying(lower(module, metadata))

    add, (x, y, out) = new_add(), operands()
    add[(2,)](x, y, out, 32, 16)
    with hooked(hooks.edit_stages, edit):
        assert result_of(tegula.compile(add_source())) == 60
        add[(2,)](x, y, out, 32, 16)
        assert out[30] == 60
    add[(2,)](x, y, out, 32, 16)
    assert result_of(tegula.compile(add_source())) == out[30] == 32


def test_the_listener_hears_of_times_and_hits(empty_cache, monkeypatch):
    with hooked(hooks.compile_listener) as events:
        tegula.compile(add_source()), tegula.compile(add_source())
        monkeypatch.setattr(settings, "always_compile", True)
        tegula.compile(add_source())
    assert [event["cache_hit"] for event in events] == [False, True, False]
    times = events[0]["times"]
    assert [stage for stage, duration in times.lowering_stages if duration > 0] == [
        "vector",
        "llvm",
        "object",
    ]
    assert times.total > times.total_lowering and not events[1]["times"].lowering_stages
    assert events[0]["metadata"]["num_warps"] == 4


def test_only_binaries_can_be_stored(empty_cache, monkeypatch):
    monkeypatch.setattr(settings, "store_binary_only", True)
    for _ in range(2):
        kernel = tegula.compile(add_source())
        assert list(kernel.asm) == ["object"] and result_of(kernel) == 32
    monkeypatch.setattr(settings, "store_binary_only", False)
    assert "llvm" in tegula.compile(add_source()).asm


def test_locations_can_name_the_ir(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "ir_locations", "tile")
    with pytest.raises(tegula.SettingError, match="TEGULA_DUMP_DIR"):
        tegula.compile(add_source())
    monkeypatch.setattr(settings, "dump_dir", str(tmp_path))
    listing = tegula.compile(add_source()).inspect_types().splitlines()
    line = listing[listing.index("    # arith.addf :: tensor<16xf32>") - 1]
    assert ".tile.located:" in line and "= arith.addf" in line


def test_a_back_end_registers_through_an_entry_point(tmp_path, monkeypatch):
    class Commenting(InterpreterBackend):
        target = "commenting"

        def stages(self):
            return {"comment": lambda module, metadata: f"made for {metadata.name}"}

    record = tmp_path / "plugin-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[tegula.backends]\ncommenting = plugin:create\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "plugin", SimpleNamespace(create=lambda architecture: Commenting()))
    monkeypatch.setattr(settings, "target", "commenting")
    backends.plugins.cache_clear()
    try:
        kernel = new_add()[(2,)](*operands(), 32, 16)
        assert kernel.asm["comment"] == "made for add_function" and result_of(kernel) == 32
    finally:
        backends.plugins.cache_clear()
