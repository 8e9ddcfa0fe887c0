import errno
import fcntl
import os
import random
import stat
import time
import warnings

import filelock
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.launching import add_source, finish, hooked, operands, start, write_script
from tegula import cli
from tegula.compiler import CacheWarning, cache


def compile_and_check(block=16):
    """Whether the cache had it."""
    with hooked(tegula.hooks.compile_listener) as events:
        kernel = tegula.compile(add_source(block), "cpu")
    x, y, out = operands()
    kernel[(32,)](x, y, out, 32)
    assert (out == x + y).all()
    return events[0]["cache_hit"]


def key(number):
    return f"{number:064x}"


def test_an_entry_is_one_private_file(empty_cache):
    assert [compile_and_check(), compile_and_check()] == [False, True]
    (entry,) = empty_cache.iterdir()
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700 and stat.S_IMODE(entry.stat().st_mode) == 0o600


@pytest.mark.parametrize("order", [(4, 8, 2), (8, 4, 2)])
def test_a_gpus_options_need_no_second_compile_for_the_cpu_unless_the_kernel_reads_them(empty_cache, order):
    @tegula.jit
    def report(out, READS: tl.constexpr):
        tl.store(out, tl.extra.cuda.num_warps() if READS else 1)

    for reads in (False, True):
        with hooked(tegula.hooks.compile_listener) as events:
            for warps in order:
                out = np.zeros(1, np.int32)
                kernel = report[(1,)](out, reads, num_warps=warps)
                assert out[0] == (warps if reads else 1) and kernel.metadata.num_warps == warps
        assert [each["cache_hit"] for each in events] == [False, not reads, not reads]


def test_every_truncation_and_flipped_byte_is_noticed(empty_cache):
    cache.write(key(1), b"some payload")
    (entry,) = empty_cache.iterdir()
    whole = entry.read_bytes()
    for position in range(len(whole)):
        for damaged in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :],
        ):
            entry.write_bytes(damaged)
            assert cache.read(key(1)) is None
    entry.write_bytes(whole)
    assert cache.read(key(1)) == b"some payload"


def replace_with_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


def replace_with_another_kernel(entry):
    compile_and_check(8)
    next(other for other in entry.parent.iterdir() if other != entry).rename(entry)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: os.truncate(entry, 99),
        lambda entry: entry.chmod(0o666),
        replace_with_pipe,
        replace_with_another_kernel,
    ],
)
def test_an_entry_that_cannot_be_trusted_is_rebuilt(damage, empty_cache):
    compile_and_check()
    damage(*empty_cache.iterdir())
    assert [compile_and_check(), compile_and_check()] == [False, True]


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    ("module", "function", "code"),
    [
        (os, "mkdir", errno.EROFS),
        (os, "replace", errno.ENOSPC),
        (fcntl, "flock", errno.ENOLCK),
        (fcntl, "flock", errno.ENOSYS),
    ],
    ids=["read-only", "full", "no locks", "no flock"],
)
def test_a_bad_disk_gives_one_warning_and_right_results(module, function, code, empty_cache, monkeypatch):
    monkeypatch.setattr(module, function, failing(code))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compile_and_check(8), compile_and_check(16)
    assert [each.category for each in caught] == [CacheWarning]
    assert os.strerror(code) in str(caught[0].message)
    assert not list(empty_cache.glob("*.draft"))


def test_a_file_in_place_of_the_folder(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path / "file"))
    with pytest.warns(CacheWarning):
        compile_and_check()
    assert (tmp_path / "file").read_text() == "mine"


def test_a_stopped_lock_holder_is_not_waited_for_for_ever(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_PATIENCE_SECONDS", 0.05)
    empty_cache.mkdir(parents=True)
    held = filelock.FileLock(empty_cache / f"{key(1)}.kernel.lock")
    with held, pytest.warns(CacheWarning, match="locked"), cache.exclusive(key(1)):
        cache.write(key(1), b"made anyway")
    assert cache.read(key(1)) == b"made anyway"


def test_the_least_recently_used_entries_go_first(empty_cache, monkeypatch):
    monkeypatch.setattr(tegula.settings, "cache_size_mb", 1)
    for number in range(4):
        cache.write(key(number), bytes(250_000))
        os.utime(empty_cache / f"{key(number)}.kernel", (number, number))
    leftover = empty_cache / f"{key(9)}.kernel.{'0' * 12}.draft"
    leftover.touch()
    os.utime(leftover, (0, 0))
    cache.read(key(0))
    cache.write(key(4), bytes(250_000))
    assert [number for number in range(5) if cache.read(key(number))] == [0, 3, 4]
    assert not leftover.exists()


def test_clear_removes_only_our_own_entries(empty_cache, capsys):
    compile_and_check()
    cache.write(key(1), b"result", kind="tuning")
    others = [empty_cache / "notes.txt", empty_cache.parent / f"{key(1)}.kernel"]
    for path in others:
        path.write_text("mine")
    assert cli.main(["cache", "info"]) == 0
    assert "2 entries (1 kernel, 1 tuning)" in capsys.readouterr().out
    assert cli.main(["cache", "clear"]) == 0
    assert sorted(path for path in empty_cache.parent.rglob("*") if path.is_file()) == sorted(others)


WORKER = """
    import itertools, select
    import tegula.compiler.pipeline

    def scale(out, FACTOR: tl.constexpr):
        i = tl.arange(0, 8)
        tl.store(out + i, i * FACTOR)

    def check(factor):
        out = np.zeros(8, np.int32)
        tegula.jit(scale)[(1,)](out, factor)
        assert (out == np.arange(8) * factor).all()

    misses = []
    listen = tegula.hooks.compile_listener.add
    listen(lambda src, cache_hit, **_: cache_hit or misses.append(src.constants[1,]))
    print("ready", flush=True)
    sys.stdin.readline()
    for factor in range(8):
        check(factor)
    for turn in itertools.count() if "until-closed" in sys.argv else ():
        check(turn % 8)
        print(turn, flush=True)
        if select.select([sys.stdin], [], [], 0.05)[0]:
            break
    print("missed", *misses)
"""


@pytest.fixture
def start_together(tmp_path):
    started = []

    def start_eight(*arguments, **variables):
        script = write_script(tmp_path, WORKER)
        started.extend(start(script, *arguments, **variables) for _ in range(8))
        for process in started:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        for process in started:
            print(file=process.stdin, flush=True)
        return started

    yield start_eight
    for process in started:
        process.kill()


@pytest.mark.slow
def test_eight_processes_compile_each_variant_once(start_together):
    missed = [word for process in start_together() for word in finish(process).split()[1:]]
    assert sorted(map(int, missed)) == list(range(8))


@pytest.mark.slow
def test_survivors_of_kills_damage_and_eviction_get_right_results(start_together, empty_cache):
    chance, workers = random.Random(0), start_together("until-closed")
    victims, survivors = workers[:3], workers[3:]
    deadline, damaged = time.monotonic() + 200, 0
    while (victims or damaged < 40) and time.monotonic() < deadline:
        files = cache.files()
        if victims and any(file.path.suffix == ".lock" for file in files) and chance.random() < 0.3:
            victims.pop().kill()
        if entries := [file for file in files if file.kind]:
            entry, action = chance.choice(entries), chance.choice(["truncate", "flip", "evict"])
            damaged += 1
            if action == "evict":
                cache.evict(entry.size * 3)
                continue
            with open(entry.path, "r+b") as file:
                file.seek(chance.randrange(max(1, entry.size)))
                file.truncate() if action == "truncate" else file.write(b"\xa5")
        time.sleep(0.04)
    assert not victims and damaged >= 40
    misses = [finish(process).splitlines()[-1].split()[1:] for process in survivors]
    assert sum(map(len, misses)) > 8
