"""Follows one program through its code, all threads at once, to learn its path and its addresses.

Every wait succeeds at its first try. A loop that is too long to replay is left early, and its last iterations get a
weight that stands for the rest.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .threads import CLUSTER, GLOBAL, LOCAL, MASK, SHARED, Event, Threads

WHOLE = 40_000  # instructions up to which a program is followed in full, which takes a few seconds
# A loop is left after this many iterations, or after a third as many if they hold this many instructions. The first
# third fills its pipeline, and the others are its steady state.
SAMPLE_ITERATIONS, SAMPLE_INSTRUCTIONS = 12, 1500
ENDLESS = 1000  # iterations after which a loop that nears no bound is taken to be a wait
REACHED = 2**30  # what a barrier's counter reads as. A test against it ends a wait, and bounds no loop.


class Trace(NamedTuple):
    events: list[Event]
    weights: list[float]  # how many runs of its instruction each event stands for
    doubts: set[str]  # what could not be followed


def loop_exits(code):
    """For each branch that can end a loop, whether it does so by being taken."""
    jumps = [(i, int(i.operands[-1], 16)) for i in code if i.opcode in ("BRA", "CALL")]
    last = [i for i in code if i.opcode == "EXIT"][-1]
    end_of_body = last.address
    # A kernel that ends with a loop may leave it by a guarded EXIT, after which it jumps back.
    exits = {} if last.guard == "PT" else {last.address: True}
    for back, start in jumps:
        if start >= back.address or back.address > end_of_body + 16:  # divergence handlers also jump back
            continue
        if condition_of(back) != "PT":
            exits[back.address] = False
        else:
            inside = [(i, goal) for i, goal in jumps if start <= i.address < back.address]
            exits |= {i.address: True for i, goal in inside if goal > back.address}
    return exits


def condition_of(branch):
    return branch.operands[0] if branch.guard == "PT" and len(branch.operands) > 1 else branch.guard


def iterations_left(margins):
    """From the margins of a loop's last three tests, or None unless they near zero at an even pace."""
    if None in margins:
        return None
    (_, first), (_, second), (compare, last) = margins
    pace = last - second
    if pace != second - first or pace * last >= 0 or abs(last) > REACHED // 2:
        return None
    whole, part = divmod(abs(last), abs(pace))
    return whole + (part > 0 or compare(0, 0) == compare(last, 0))


class Tracer:
    def __init__(self, code, threads, sampling):
        self.code, self.threads, self.sampling, self.exits = code, threads, sampling, loop_exits(code)
        self.events, self.weights, self.doubts = [], [], set()
        self.tests = defaultdict(list)  # for each loop that is running: the trace's length and the margin at each test

    def leaves_early(self, branch):
        """Called at each test that would stay in its loop."""
        tests = self.tests[branch.address]
        tests.append((len(self.events), self.threads.margins.get(condition_of(branch).lstrip("!"))))
        is_long = len(self.events) - tests[0][0] >= SAMPLE_INSTRUCTIONS
        if len(tests) < SAMPLE_ITERATIONS // (3 if is_long else 1):
            return False
        left = iterations_left([margin for _, margin in tests[-3:]])
        if left is None and len(tests) >= ENDLESS:
            self.doubts.add(f"the loop at {branch} nears no end, and was left after {ENDLESS} iterations")
            return True
        if left is None or not self.sampling:
            return False
        steady = tests[max(1, len(tests) // 3) - 1 :]
        start, factor = steady[0][0], 1 + left / (len(steady) - 1)
        self.weights[start:] = [weight * factor for weight in self.weights[start:]]
        return True

    def is_taken(self, branch, by_all):
        if branch.address not in self.exits:
            return by_all
        ending = self.exits[branch.address]
        if by_all != ending and not self.leaves_early(branch):
            return by_all
        self.tests.pop(branch.address, None)
        return ending

    def run(self):
        threads, at = self.threads, 0
        resumes, last_resume = threads.zero, -1  # a thread that jumps ahead of the others sleeps until this address
        everyone = threads.zero == 0
        while True:
            instruction, at = self.code[at], at + 1
            opcode, awake = instruction.opcode, everyone
            if last_resume >= 0:
                awake = resumes <= instruction.address
                resumes = np.where(awake, 0, resumes)
                last_resume = last_resume if last_resume > instruction.address else -1
            guard = condition_of(instruction) if opcode == "BRA" else instruction.guard
            threads.all_active = awake is everyone and guard == "PT"
            threads.active = awake if guard == "PT" else awake & (threads.get(guard) != 0)
            event = Event(instruction)
            if opcode == "EXIT":
                if self.is_taken(instruction, bool(threads.active[awake].all())):
                    return Trace(self.events, self.weights, self.doubts)
                resumes, last_resume = np.where(threads.active, MASK, resumes), MASK
            elif opcode == "BRA" or (opcode == "CALL" and instruction.address in self.exits):
                goal, by_all = int(instruction.operands[-1], 16), bool(threads.active[awake].all())
                if self.is_taken(instruction, by_all):
                    at, event = goal // 16, Event(instruction, taken=True)
                elif not by_all and threads.active.any():
                    resumes, last_resume = np.where(threads.active, goal, resumes), max(last_resume, goal)
            elif opcode in SHARED or opcode in GLOBAL:
                event = threads.access(instruction)
            elif opcode in CLUSTER:
                event = threads.exchange(instruction)
            elif opcode in LOCAL:
                event = threads.spill(instruction)
            # A call is the slow path of a division, which ordinary values do not take.
            elif opcode != "CALL" and not threads.compute(instruction) and threads.active.any():
                self.doubts.add(f"{opcode} is unknown, and counts only for its issue")
            self.events.append(event)
            self.weights.append(1)


def trace(code, warps, constants, read_memory):
    """Of the grid's first program. `constants` is its constant bank; `read_memory` maps addresses to integers."""

    def follow(sampling):
        with np.errstate(all="ignore"):  # most registers that hold floats hold none of their real values here
            return Tracer(code, Threads(warps, constants, read_memory), sampling).run()

    sampled = follow(sampling=True)
    return follow(sampling=False) if len(sampled.events) < sum(sampled.weights) <= WHOLE else sampled
