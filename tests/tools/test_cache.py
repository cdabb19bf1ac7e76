"""The tuning cache: what shares an entry, and that no state of the file gives a wrong plan."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import torch

import tritongru
from tritongru.plan.planner import ranked_tilings
from tritongru.plan.problem import ENGINES, Plan
from tritongru.tuning import cache, choices, search

from ..support import DEVICE, ROOT
from .problems import H100, PLACE, forget, problem_of, ranked_plan, store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def path():
    return cache.location()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("training", "steps"), [(True, 4), (False, 4), (True, 1)])
def test_a_choice_comes_back_as_it_was_stored(engine, training, steps):
    problem = problem_of(hidden=64, training=training, steps=steps)
    chosen = ranked_plan(engine, problem, 1)
    chosen = chosen._replace(forward=chosen.forward._replace(prefetch_depth=search.depths(engine, chosen.forward)[2]))
    store(problem, chosen)
    assert choices.stored_plan(problem, H100) == chosen


def test_what_shares_a_key_and_what_does_not(monkeypatch):
    def key(device=H100, **changes):
        return choices.key_for(problem_of(**{"batch": 3} | changes), device)

    def ones(*shape, dtype):
        return torch.ones(shape, dtype=dtype, device=DEVICE)

    def control(name, *shape, dtype=torch.float16):
        return key(controls={name: ones(*shape, dtype=dtype)})

    assert key() == key(batch=4) == key(steps=3) == key(inputs=9)
    keys = [
        key(),
        *(key(device) for device in (H100._replace(name="H200"), H100._replace(sms=114))),
        *(key(**{name: 5}) for name in ("hidden", "batch", "steps")),
        *(key(steps=1, inputs=inputs) for inputs in (3, 9)),
        *(key(dtype=dtype) for dtype in (torch.bfloat16, torch.float32)),
        key(training=False),
        key(bidirectional=True),
        key(reset_after=False),
        control("lengths", 3, dtype=torch.int64),
        control("resets", 4, 3, dtype=torch.bool),
        key(controls={"resets": ones(4, 3, dtype=torch.bool), "reset_state": ones(1, 3, 4, dtype=torch.float16)}),
        *(control(name, 4, 3, width) for name in ("state_decay", "update_scale") for width in (1, 4)),
    ]
    import triton

    triton_version, ours = cache.versions()
    assert triton_version.startswith(triton.__version__) and ours == tritongru.__version__
    for versions in (("9.9", ours), (triton_version, "9.9")):
        monkeypatch.setattr(cache, "versions", lambda versions=versions: versions)
        keys.append(key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(("engine", "field"), [("sharded", "multi_tile"), ("streamed", "split")])
def test_a_choice_adapts_to_each_batch_of_its_bucket(engine, field):
    base, changed = problem_of(hidden=384, training=False), 0
    for low, high in ((2**n + 1, 2 ** (n + 1)) for n in range(2, 13)):
        for tuned, real in ((low, high), (high, low)):
            tuned, real = base._replace(batch=tuned), base._replace(batch=real)
            for tiling in ranked_tilings(engine, tuned, False, H100):
                choices.adopt({choices.key_for(tuned, H100): Plan(engine, tiling)})
                adapted = choices.stored_plan(real, H100).forward
                assert adapted in ranked_tilings(engine, real, False, H100)
                assert adapted._replace(multi_tile=tiling.multi_tile, split=tiling.split) == tiling
                changed += getattr(adapted, field) != getattr(tiling, field)
    assert changed


EDITS = {
    "engine": lambda entry: entry.update(engine="cudnn"),
    "another engine's tiles": lambda entry: entry.update(engine="sharded"),
    "rows": lambda entry: entry["forward"].update(rows=3),
    "too few units": lambda entry: entry["backward"].update(units=32),
    "warps": lambda entry: entry["forward"].update(warps=1),
    "negative depth": lambda entry: entry["forward"].update(ahead=-8),
    "huge depth": lambda entry: entry["forward"].update(ahead=2**31),
    "float": lambda entry: entry["forward"].update(ahead=float(entry["forward"]["ahead"])),
    "text": lambda entry: entry["key"].update(hidden="64"),
    "unknown field": lambda entry: entry["forward"].update(stages=2),
    "missing field": lambda entry: entry["forward"].pop("rows"),
    "no forward": lambda entry: entry.update(forward=None),
    "no backward": lambda entry: entry.pop("backward"),
    "empty": dict.clear,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_entry_costs_one_warning_and_spares_the_others(path, edit):
    problem, other = problem_of(hidden=64), problem_of(hidden=65)
    for each in (problem, other):
        store(each, ranked_plan("resident", each))
    document = json.loads(path.read_text())
    EDITS[edit](document["choices"][0])
    path.write_text(json.dumps(document))
    with pytest.warns(RuntimeWarning, match="tuning cache") as caught:
        assert [choices.stored_plan(problem, H100) for _ in range(2)] == [None, None]
        assert choices.stored_plan(other, H100) == ranked_plan("resident", other)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "content",
    [b'{"version": 1, "choi', b"\xff\x00\x80", b"[]", b'{"a": 1}', b'{"version": 2, "choices": []}', b"[" * 10**6],
    ids=lambda content: repr(content[:20]),
)
def test_a_file_that_is_no_cache_costs_one_warning_and_is_not_overwritten(path, content, stopwatch, launches):
    path.write_bytes(content)
    stopwatch.cost = lambda engine, *_: 1 if engine == "streamed" else 9
    module, x = tritongru.GRU(3, 4, device=DEVICE), torch.randn(2, 2, 3, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="is ignored") as caught:
        module(x)
        tritongru.autotune(module, x)
        module(x)
    assert launches.passes == [("resident", "forward"), ("streamed", "forward")]
    assert len(caught) == 1
    assert path.read_bytes() == content


@pytest.mark.parametrize("obstacle", ["a file for a folder", "a held lock"])
def test_an_unwritable_cache_costs_one_warning_and_the_choices_still_serve(path, stopwatch, monkeypatch, obstacle):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0)
    if obstacle == "a file for a folder":
        path.touch()
        monkeypatch.setenv("TRITONGRU_CACHE", str(path / "tuning.json"))
    with filelock.FileLock(f"{path}.lock"), pytest.warns(RuntimeWarning, match="tuning cache") as caught:
        for problem in (problem_of(hidden=4), problem_of(hidden=5)):
            choices.tune(problem, H100, PLACE)
            assert choices.stored_plan(problem, H100) is not None
    assert len(caught) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_still_reads(path, encoding):
    problem = problem_of()
    path.touch()
    store(problem, ranked_plan("streamed", problem))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert choices.stored_plan(problem, H100) == ranked_plan("streamed", problem)


def test_writers_at_once_lose_nothing_and_readers_see_whole_files(path):
    problem = problem_of()
    key, chosen = choices.key_for(problem, H100), ranked_plan("resident", problem)

    def rank(number):  # each call locks through its own descriptor, as another process would
        for hidden in range(8 * number, 8 * number + 8):
            cache.add(path, {key._replace(hidden=hidden): chosen})
            assert key._replace(hidden=hidden) in cache.parse(path)

    with ThreadPoolExecutor(6) as ranks:
        list(ranks.map(rank, range(6)))
    assert sorted(key.hidden for key in cache.parse(path)) == list(range(48))


def test_reading_writes_nothing(path):
    assert choices.stored_plan(problem_of(), H100) is None
    assert list(path.parent.iterdir()) == []


def test_the_default_place_is_the_user_s_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITONGRU_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.location() == tmp_path / "tritongru" / "tuning.json"


def test_choices_ship_with_a_model(stopwatch, monkeypatch, tmp_path, launches):
    stopwatch.cost = lambda engine, *_: 1 if engine == "streamed" else 9
    module, x = tritongru.GRU(3, 4, device=DEVICE), torch.randn(2, 2, 3, device=DEVICE)
    tritongru.autotune(module, x)
    shipped = tmp_path / "model" / "tuning.json"
    tritongru.save_tuning(shipped)

    monkeypatch.setenv("TRITONGRU_CACHE", str(tmp_path / "elsewhere.json"))
    forget()
    module(x)
    tritongru.load_tuning(str(shipped))
    module(x)
    assert launches.passes == [("resident", "forward"), ("streamed", "forward")]
    with pytest.raises(FileNotFoundError):
        tritongru.load_tuning(tmp_path / "misspelt.json")


def test_the_documented_format_is_the_real_one(path):
    example = (ROOT / "docs" / "tuning.md").read_text().split("```json\n")[1].split("```")[0]
    path.write_text(example)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (entry,) = cache.parse(path).items()
    assert [cache.encode(*entry)] == json.loads(example)["choices"]
    assert list(json.loads(example)["choices"][0]["forward"]) == [k for k in cache.TILING_KEYS if k != "cluster"]


def test_a_path_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tritongru.save_tuning("~/tuning.json")
    tritongru.load_tuning("~/tuning.json")
    assert (tmp_path / "home" / "tuning.json").is_file() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("mode", [0o666, 0o600])
def test_a_write_keeps_the_file_s_permissions(path, mode):
    path.touch()
    path.chmod(mode)
    store(problem := problem_of(), ranked_plan("resident", problem))
    assert path.stat().st_mode & 0o777 == mode and cache.parse(path)


def test_a_pipe_is_neither_read_nor_replaced(path):
    os.mkfifo(path)
    with pytest.warns(RuntimeWarning, match="not a regular file"):
        tritongru.load_tuning(path)
    for write in (tritongru.save_tuning, cache.clear):
        with pytest.raises(ValueError, match="not a regular file"):
            write(path)
    assert path.is_fifo()


def test_an_entry_that_only_another_release_can_read_is_kept_quietly(path):
    entry = {"key": {"tritongru": "99.0", "cluster": 4}, "engine": "another"}
    path.write_text(json.dumps({"version": 1, "choices": [entry]}))
    store(problem := problem_of(), ranked_plan("resident", problem))
    assert entry in cache.entries(path) and len(cache.parse(path)) == 1
