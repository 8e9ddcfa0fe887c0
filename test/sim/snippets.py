"""Small kernels written in PTX."""

import numpy as np

from sim import device

# %r0 is the thread and %r1 the program. %d0 points to the data and %r2 to 4 KiB of shared memory;
# %d1 and %r3 point to the thread's own word of each.
TEMPLATE = """
.version 8.8
.target {target}
.address_size 64
.file 1 "/kernels/snippet.py"
.visible .entry snippet(.param .u64 data) {{
  .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>; .reg .b64 %d<8>;
  .shared .align 1024 .b8 tile[4096];
  mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; mov.u32 %r2, tile; mad.lo.u32 %r3, %r0, 4, %r2;
  ld.param.u64 %d0, [data]; mad.wide.u32 %d1, %r0, 4, %d0;
  {body}
  ret;
}}
"""


def ptx_of(body, arch="sm_90"):
    """Line n of `body` is line n of snippet.py."""
    lines = "\n".join(f".loc 1 {n} 0\n{line}" for n, line in enumerate(body.strip().splitlines(), 1))
    return TEMPLATE.format(target=device.target_of(arch), body=lines)


def run_snippet(body, threads=64, grid=1, data=None, arch="sm_90", **options):
    data = np.arange(1024, dtype=np.int32) if data is None else data
    device.run(ptx_of(body, arch), "snippet", grid, threads, data, arch=arch, **options)
    return data


def evaluate(instruction, result, *sources, arch="sm_90"):
    """Runs `instruction` on each element of the sources. It names them `a`, `b`, ... and the result `d`."""
    sources = [np.ascontiguousarray(each) for each in np.broadcast_arrays(*sources)]
    count = sources[0].size
    out = np.zeros(count, result)
    arrays = dict(zip("abce", sources, strict=False)) | {"d": out}
    parameters = ", ".join(f".param .u64 {name}_at" for name in arrays)
    registers = "".join(f".reg .b{max(16, 8 * each.itemsize)} {name};" for name, each in arrays.items())

    def access(name, text):
        size = arrays[name].itemsize
        return f"ld.param.u64 at, [{name}_at]; mad.wide.u32 at, i, {size}, at; " + text.format(8 * size, name)

    loads = "\n".join(access(name, "ld.global.b{} {}, [at];") for name in arrays)
    ptx = f"""
    .version 8.8
    .target {device.target_of(arch)}
    .address_size 64
    .visible .entry each({parameters}) {{
      .reg .pred p, q; .reg .b32 i, j, k; .reg .b64 at; {registers}
      mov.u32 i, %ctaid.x; mov.u32 j, %tid.x; mad.lo.u32 i, i, 256, j;
      setp.ge.u32 p, i, {count}; @p ret;
      {loads}
      {instruction};
      {access("d", "st.global.b{} [at], {};")}
    }}"""
    device.run(ptx, "each", -(-count // 256), 256, *arrays.values(), arch=arch)
    return out
