"""The commands. Those that must choose Triton's mode run in a process of their own."""

import re

import pytest
import torch

from tritongru.cli import bench, common, main, tune
from tritongru.core.slots import slots_for
from tritongru.launch.passes import Backward, Forward
from tritongru.plan.problem import ENGINES
from tritongru.tuning import cache, timing

from ..support import DEVICE, python
from .problems import problem_of, ranked_plan, store

TINY = ["--input", "3", "--hidden", "4", "--batch", "2", "--steps", "3"]


@pytest.fixture(autouse=True)
def restored_mode(monkeypatch):
    """A command sets the variable, which must not outlive its test."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))


def rows(text, label):
    """The cells of each table row that starts with the label."""
    cells = [[cell.strip() for cell in line.split("│")[1:-1]] for line in text.splitlines()]
    return [row[1:] for row in cells if row[:1] == [label]]


def failure(capsys, *arguments, status=1):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == status
    return capsys.readouterr().err


def test_bench_with_no_gpu_checks_every_engine_and_times_nothing():
    done = python("-m", "tritongru", "bench", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert all(engine in done.stdout for engine in ENGINES)
    assert "against nn.GRU" in done.stdout and "Nothing was timed" in done.stdout and "speed-up" not in done.stdout
    for label in ("output", "h_n", "grad input", "grad weight_hh"):
        (errors,) = rows(done.stdout, label)
        assert len(errors) == 3 and all(0 < float(error) < 2e-3 for error in errors)


def test_bench_on_a_gpu_that_is_too_old_uses_the_interpreter():
    code = """
import sys, types, torch
from tritongru.cli import main
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(name="Tesla T4", major=7, minor=5)
main(sys.argv[1:])"""
    done = python("-c", code, "bench", "--engine", "resident", "--inference", *TINY)
    assert done.returncode == 0, done.stderr
    assert "Tesla T4 is sm_75" in done.stdout and "All errors are within" in done.stdout


@pytest.mark.parametrize(
    ("flags", "against", "expected"),
    [
        ("--bidirectional --layers 2 --packed --no-bias", "nn.GRU", {"directions": 2, "precision": "fp16"}),
        ("--reset-state --layers 2", "PyTorch loop", {"slots": slots_for(True, False, False, True)}),
        ("--groups 2 --input 4 --layer-norm joint --state-mask", "PyTorch loop", {"hidden": 2, "norms": 1}),
        ("--dtype float32 --inference", "nn.GRU", {"precision": "tf32", "backward": False}),
        ("--dtype float32 --no-tf32 --reset-before", "PyTorch loop", {"precision": "fp32", "reset_after": False}),
        (
            "--dtype bfloat16 --lengths --resets --update-scale --state-decay",
            "PyTorch loop",
            {"precision": "bf16", "padded": True, "scale_width": 1, "decay_width": 4},
        ),
    ],
)
def test_bench_options_reach_the_kernels(flags, against, expected, launches, capsys):
    main(["bench", "--engine", "streamed", *TINY, *flags.split()])
    assert launches.engines == {"streamed"}
    assert {name: getattr(launches[-1], name) for name in expected} == expected
    assert f"against {against}" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [1.05, torch.nan])
def test_bench_fails_on_a_wrong_gradient(monkeypatch, capsys, fault):
    backward = Backward.__call__

    def faulty(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(x=gradients.x * fault)

    monkeypatch.setattr(Backward, "__call__", faulty)
    assert failure(capsys, "bench", "--engine", "resident", *TINY).strip().endswith(": resident's grad input")


def test_bench_fails_when_the_first_use_check_does(monkeypatch, capsys, first_use_check):
    forward = Forward.__call__
    monkeypatch.setattr(Forward, "__call__", lambda *arguments: (forward(*arguments)[0] + 1, None, None))
    assert "differs from the reference" in failure(capsys, "bench", "--engine", "resident", "--inference", *TINY)


def test_bench_never_passes_pytorch_off_as_the_kernels(monkeypatch, capsys):
    monkeypatch.setenv("TRITONGRU_ENGINE", "torch")
    assert "TRITONGRU_ENGINE=torch" in failure(capsys, "bench", *TINY)


@pytest.mark.interpreter
def test_bench_s_timing_table(monkeypatch, capsys, launches):
    """The GPU's half of the command, with a clock that charges 1 ms for our kernels and 3 ms for anything else."""

    def seconds(call, place):
        launches.clear()
        call()
        return 1e-3 * len(launches) or 3e-3

    monkeypatch.setattr(timing, "seconds", seconds)
    gpu = {"reset_peak_memory_stats": None, "memory_allocated": 2**20, "max_memory_allocated": 2**22}
    for name, value in (gpu | {"get_device_name": "a GPU"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda place, value=value: value)
    monkeypatch.setattr(bench, "check", lambda call, seeds, _: bench.compare_speed(call, seeds, "resident"))
    main(["bench", *TINY])
    text = capsys.readouterr().out
    assert rows(text, "forward") == [["1.000", "3.000", "3.00x", "3.0", "3.0"]]
    assert rows(text, "forward + backward") == [["2.000", "3.000", "1.50x", "3.0", "3.0"]]


@pytest.mark.gpu
def test_bench_on_a_gpu(capsys, launches):
    main(["bench"])
    text = capsys.readouterr().out
    assert launches.engines == {"resident"}
    assert re.fullmatch(r"\d+\.\d\dx", rows(text, "forward + backward")[0][2]) and "Nothing was timed" not in text


def test_inspect_compiles_even_when_the_interpreter_is_asked_for():
    arguments = ["--hidden", "16", "--arch", "sm_86", "--layers", "2", "--packed"]
    done = python("-m", "tritongru", "inspect", *arguments, interpret=True, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert "RTX 3090" in done.stdout and "layer 0, 1: resident" in done.stdout
    for name in ("forward", "backward"):
        kernel, _, _, registers, spilled, shared = rows(done.stdout, name)[0]
        assert (kernel, spilled) == ("resident_gru", "0") and 16 < int(registers) <= 255 and int(shared) > 0
    ((forward, backward),) = rows(done.stdout, "HMMA")
    assert float(forward) > 0 and float(backward) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--hidden 256 --steps 100000 --resets", "cluster_gru"),
        ("--hidden 256 --arch sm_80", "sharded_gru"),
        ("--engine streamed --dtype float64 --arch sm_120", "streamed_gru"),
        ("--engine streamed --steps 1 --inference", "streamed_step"),
    ],
)
def test_inspect_other_engines(flags, kernel):
    done = python("-m", "tritongru", "inspect", *flags.split())
    assert done.returncode == 0, done.stderr
    assert [row[0] for row in rows(done.stdout, "forward")].count(kernel) == 1
    assert bool(rows(done.stdout, "backward")) == ("--inference" not in flags)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "required: command"),
        ("bench --hidden 0", 2, "--hidden: expected a whole number of at least 1, got '0'"),
        ("tune --steps 1e3", 2, "--steps: expected a whole number"),
        ("bench --hidden 99999999999999999999", 2, "--hidden: 99999999999999999999 is too large"),
        ("inspect --layers 100000", 2, "--layers: 100000 is too large"),
        ("inspect --steps 10000000 --batch 10000000", 1, "GiB of GPU memory"),
        ("tune --hidden 16000 --layers 250", 1, "GiB of GPU memory"),
        ("bench --groups 3", 1, "--hidden is the total of all groups, so groups=3 must divide it"),
        ("inspect --layer-norm joint --reset-before", 1, "layer_norm cannot be combined with reset_after=False"),
        ("bench --dtype int8", 2, "bfloat16"),
        ("inspect --arch sm_75", 2, "sm_80"),
        ("inspect --engine resident --hidden 512", 1, "resident serves H up to"),
        ("bench --engine sharded --dtype float64", 1, "no fp64"),
        ("bench --packed --state-decay", 1, "--packed cannot be combined with --state-decay"),
    ],
)
def test_bad_arguments_get_a_message(capsys, arguments, status, message):
    assert message in failure(capsys, *arguments.split(), status=status)


def test_tune_with_no_gpu_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in failure(capsys, "tune")


@pytest.fixture
def tune_here(monkeypatch, stopwatch):
    monkeypatch.setattr(tune, "run", lambda options: tune.tune_call(options, DEVICE))


@pytest.mark.parametrize(
    ("flags", "features"),
    [
        ([], ["", "training"]),
        (["--steps", "1", "--inference"], ["input=3"]),
        (["--inference", "--layer-norm", "joint", "--state-mask"], ["layer_norm=joint state_mask"]),
    ],
)
def test_tune_saves_a_choice_for_each_mode(tune_here, stopwatch, capsys, flags, features):
    stopwatch.cost = lambda engine, *_: 1 if engine == "streamed" else 9
    main(["tune", *TINY, *flags])
    assert [key.features for key in cache.parse(cache.location())] == features
    assert f"Saved in {cache.location()}" in capsys.readouterr().out


def test_tune_fails_if_it_cannot_save(tune_here, capsys):
    cache.location().write_text("notes")
    with pytest.warns(RuntimeWarning):
        assert "could not be saved" in failure(capsys, "tune", *TINY)


def test_cache_shows_and_clears(capsys):
    path, problem = cache.location(), problem_of(hidden=40)
    store(problem, ranked_plan("streamed", problem))
    main(["cache"])
    ((shape, plan, _),) = rows(capsys.readouterr().out, "H100, 132 SMs")
    assert (shape, plan) == ("H=40 B<=2 T<=4 fp16 training", str(ranked_plan("streamed", problem)))
    path.write_text(path.read_text()[:-9])
    assert f"cannot show {path}" in failure(capsys, "cache", "show")
    for _ in range(2):
        main(["cache", "clear"])
        assert not path.exists()


def test_missing_triton_is_named(monkeypatch, capsys):
    monkeypatch.setattr(common.importlib.util, "find_spec", lambda name: None)
    assert "triton is not installed" in failure(capsys, "inspect")
