"""Predicts our layer's time on an H100 from its machine code. Needs no GPU: every figure is modelled, not timed.

With no options, it models every workload and writes docs/model.md's tables and chart. With any, it prints the tables.
"""

import argparse
import json
import sys

import triton

from tritongru.core.errors import CannotServe
from tritongru.plan.devices import interpreted
from tritongru.plan.problem import ENGINES, Tiling

from ..cases import MODES
from ..pages import DOCS, write_page
from ..plots import modelled_chart
from ..workloads import WORKLOADS, Workload
from . import features, sweep, tables
from .layer import predict
from .machine import LIKELY, MACHINES
from .recording import NotCompiled, Pins

PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
RESULTS = "## Results"  # the heading in docs/model.md from which the page is rewritten


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def shape(text):
    numbers = [positive(part) for part in text.split(",")]
    if len(numbers) != 6 or numbers[3] > 2:
        raise argparse.ArgumentTypeError(f"expected I,H,LAYERS,DIRECTIONS,B,T with 1 or 2 directions, got {text}")
    return Workload(*numbers[:3], numbers[3] == 2, *numbers[4:])


def tiling(text):
    pairs = [part.partition("=")[::2] for part in text.split(",")]
    if unknown := [field for field, _ in pairs if field not in Tiling._fields]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(Tiling._fields)}")
    return tuple((field, Tiling.__annotations__[field](int(value))) for field, value in pairs)


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    cases.add_argument("--shape", nargs="+", type=shape, metavar="I,H,LAYERS,DIRECTIONS,B,T")
    cases.add_argument("--sweep", nargs="*", choices=sweep.FORMS, help="shapes beyond the workloads, the worst first")
    cases.add_argument("--features", action="store_true", help="features against the code that they replace")
    parser.add_argument("--hidden", nargs="+", type=positive, default=sweep.HIDDEN, help="of the sweep")
    parser.add_argument("--batch", nargs="+", type=positive, default=sweep.BATCH, help="of the sweep")
    parser.add_argument("--dtype", nargs="+", choices=PRECISIONS, default=["float16", "float32"])
    parser.add_argument("--passes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--engine", choices=ENGINES, default="", help="in place of the planner's")
    for name in ("forward", "backward"):
        about = f"fields that replace those of the planner's {name} tiling"
        parser.add_argument(f"--{name}-tiling", type=tiling, default=(), metavar="FIELD=N,...", help=about)
    parser.add_argument("--breakdown", action="store_true", help="also each launch, and each step's critical path")
    parser.add_argument("--ranges", action="store_true", help="also on a fast and a slow machine")
    parser.add_argument("--json", action="store_true", help="only our microseconds, for one case and dtype")
    return parser


def chosen_sizes(options):
    if options.shape:
        return {sweep.label(size): size for size in options.shape}
    if options.sweep is not None:
        return sweep.shapes(options.sweep or sweep.FORMS, options.hidden, options.batch)
    return {name: WORKLOADS[name] for name in options.workloads}


def modelled_rows(options, machines):
    pins = Pins(options.engine, options.forward_tiling, options.backward_tiling)
    for precision in map(PRECISIONS.get, options.dtype):
        for name, size in chosen_sizes(options).items():
            for mode in [mode for mode in MODES[: 1 + size.training] if mode in options.passes]:
                predictions = predict(size._replace(training=mode == "training"), precision, pins, machines)
                row = tables.Row((name, precision, mode), dict(zip(machines, predictions, strict=True)))
                if not options.json:
                    print(*row.labels, f"{row.likely.speedup:.2f}x", file=sys.stderr, flush=True)
                yield row


def heading():
    return f"**Modelled, not timed**, with Triton {triton.__version__}."


def feature_blocks():
    return ["Features in fp16, against the code that they replace, in µs:", features.compared(features.modelled())]


def main():
    parser, for_docs = make_parser(), len(sys.argv) == 1
    options = parser.parse_args()
    if interpreted():
        parser.error("the model replays compiled kernels: unset TRITON_INTERPRET")
    if options.features:
        if len(sys.argv) > 2:
            parser.error("--features takes no other option")
        return print("\n\n".join([heading(), *feature_blocks()]))
    if options.json and len(chosen_sizes(options)) * len(options.dtype) != 1:
        parser.error("--json needs one --shape or workload, and one --dtype")
    try:
        rows = list(modelled_rows(options, MACHINES if for_docs or options.ranges else (LIKELY,)))
    except (CannotServe, NotCompiled) as refusal:
        sys.exit(str(refusal))
    if not rows:
        parser.error("these options leave no case to model")
    if options.json:
        return print(json.dumps({row.labels[-1]: round(row.likely.ours, 2) for row in rows}))
    if options.sweep is not None:
        rows.sort(key=lambda row: row.likely.speedup)
    blocks = [f"{heading()} {tables.summary(rows)}"]
    blocks += ["A call, in µs:", tables.calls(rows)]
    if for_docs or options.breakdown:
        blocks += ["A step, and the cycles of its critical path:", tables.steps(rows)]
    if options.breakdown:
        blocks += ["What each call launches:", tables.launches(rows)]
    if for_docs:
        page = DOCS / "model.md"
        blocks.insert(1, modelled_chart({row.labels: row.speedups() for row in rows}, DOCS / "modelled.png"))
        write_page(page, [page.read_text(encoding="utf-8").partition(RESULTS)[0] + RESULTS, *blocks, *feature_blocks()])
    else:
        print("\n\n".join(blocks))


if __name__ == "__main__":
    main()
