"""A random sequence of operations gives the same results with and without the gateway."""

import json
import re
from random import Random

import pytest

from .conftest import DRIVERS, every_store

ROUNDS = 12
DUMP = ("dump", {})


def sequence(driver, seed):
    random, steps = Random(seed), driver.opening()
    for number in range(ROUNDS):
        if number == ROUNDS * 2 // 3:
            steps += [("recreate", {}), *driver.opening()]
        operations = driver.operations(random)
        steps += random.sample(operations, len(operations))
    return [*steps, DUMP]


def attempt(client, step):
    """As text, in which `1` differs from `1.0` and from `true`."""
    try:
        return json.dumps(client.perform(*step), sort_keys=True)
    except client.Error as error:
        return f"raised {client.describe(error)}"


def run_directly(store, steps):
    """The results, and the steps that changed the store and yet failed.

    Qdrant stops in mid-write at a missing point. The gateway then says so in place of the store.
    """
    results, half_done = [], set()
    for number, step in enumerate(steps):
        before = store.kind == "qdrant" and attempt(store.direct, DUMP)
        results.append(attempt(store.direct, step))
        if before and results[-1].startswith("raised") and attempt(store.direct, DUMP) != before:
            half_done.add(number)
    return results, half_done


def is_refused_as_malformed(result):
    """The gateway answers for itself where it cannot read a call's items."""
    return bool(
        re.match(r'raised (Aegis: `\w+` must be|400: .*"code":"invalid_arguments")', result)
    )


@every_store
@pytest.mark.parametrize(("seed", "undo"), [(1, "false"), (2, "true")])
def test_the_gateway_changes_no_result_and_no_error(aegis, store, seed, undo):
    steps = sequence(DRIVERS[store.kind], seed)
    expected, half_done = run_directly(store, steps)
    errors = sum(result.startswith("raised") for result in expected)
    assert 0 < errors < len(steps) / 3

    store.empty()
    aegis.start(upstream=f"undo = {undo}")
    agent, in_doubt = aegis.session("writer"), False
    for number, (step, result) in enumerate(zip(steps, expected, strict=True)):
        got = attempt(agent, step)
        told_half_done = number in half_done and got.startswith("raised 502")
        refused_sooner = result.startswith("raised") and is_refused_as_malformed(got)
        if not (told_half_done or refused_sooner):
            assert got == result, f"step {number}: {step}"
        # A batch that stops between two edits of one item leaves content that no version has.
        in_doubt |= told_half_done and "may have been" in got
        fitting = [[], ["unverified"]] if in_doubt else [[]]
        assert agent.labels() in fitting, f"step {number}: {step} gave {result}"
    assert attempt(store.direct, DUMP) == expected[-1]
