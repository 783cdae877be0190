"""A gradient through an assignment, an update or a step is either complete or refused."""

import gc

import numpy as np
import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm import graph, op, tensor
from tessera_tvm.errors import TesseraError
from tessera_tvm.lang import nodes

START = np.float32([0.5, -1])


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def refused(cause):
    return pytest.raises(TesseraError, match=f"E_GRAPH_INVALID.*{cause}")


def slope(x, **options):
    return graph.backward((x * x * x).sum(), x, **options)


def adapted(w, count, style="rebinding", **options):
    fast = w if style == "rebinding" else w * 1
    for _ in range(count):
        if style == "rebinding":
            fast = fast - 0.01 * slope(fast, **options)
        elif style == "assign":
            fast.assign(fast - 0.01 * slope(fast, **options))
        else:
            fast -= 0.01 * slope(fast, **options)
    return fast


def meta_gradient(start, count):
    fast = w = torch.tensor(start, requires_grad=True)
    for _ in range(count):
        fast = fast - 0.01 * torch.autograd.grad((fast**3).sum(), fast, create_graph=True)[0]
    return torch.autograd.grad((fast + w).sum(), w)[0].numpy()


@pytest.mark.parametrize("style", ["rebinding", "in place", "assign"])
def test_a_gradient_passes_through_inner_steps(style):
    w = tensor.parameter(START)
    close(graph.backward((adapted(w, 3, style) + w).sum(), w), meta_gradient(START, 3))


def test_inner_steps_are_differentiated_in_every_outer_step_and_when_compiled():
    first = w = tensor.parameter(START)
    for _ in range(20):
        found = graph.backward((adapted(w, 3) + w).sum(), w)
        close(found, meta_gradient(w.numpy(), 3))
        w = w - 0.01 * found
    step = graph.training_step(lambda: graph.backward((adapted(first, 2) + first).sum(), first))
    close(tessera.compile(step, ())(), meta_gradient(START, 2))


def test_a_long_run_of_updates_is_refused_unless_it_is_kept():
    w = tensor.parameter(START)
    with refused("updated by a gradient"):
        graph.backward((adapted(w, 18) + w).sum(), w)
    kept = graph.module(lambda w: graph.backward(adapted(w, 18, keep_history=True).sum(), w))
    assert kept(op.tensor(("N",))).shape == (tensor.dim("N"),)


def test_a_gradient_passes_through_assignments_that_were_read():
    w, state = tensor.from_numpy(START), tensor.ones(2)
    for _ in range(3):
        state.assign(state * w).numpy()
    close(graph.backward((state + w).sum(), w), 3 * START**2 + 1)
    close(graph.backward(op.reduce_sum([w[0], 2.0, w[1] * w[1]]), w), [1, -2])


@pytest.mark.parametrize("is_read", [False, True])
def test_a_gradient_through_a_parameters_update_is_refused(is_read):
    w, copy, rate = tensor.parameter(START), tensor.parameter(START), tensor.from_numpy(0.1)
    copy.assign(w * 2)
    if is_read:
        copy.numpy()
    with refused("updated in place"):
        graph.backward((copy + w).sum(), w)
    close(graph.backward((op.stop_gradient(copy) + w).sum(), w), [1, 1])
    older = w * 2
    w -= rate * slope(w)
    with refused("updated in place"):
        graph.backward(w.sum() + rate, rate)
    with refused("a part of the loss"):
        graph.backward((older + w).sum(), w)


@pytest.mark.parametrize("make", [tensor.parameter, tensor.from_numpy])
def test_networks_trained_in_turn_are_constants_to_each_other(make):
    ours, theirs = [make(START), make(START + 1)], [START, START + 1]
    for turn in (0, 1, 0, 1):
        ours[turn] -= 0.1 * graph.backward((ours[0] * ours[1]).sum(), ours[turn])
        theirs[turn] = theirs[turn] - 0.1 * theirs[1 - turn]
    close(op.stack(ours), theirs)


def test_a_gradient_through_a_steps_result_is_refused():
    w, state = tensor.parameter(START), tensor.zeros(2)

    @graph.training_step
    def step():
        state.assign(w * 3)
        return w * w, slope(w), op.stop_gradient(w * w)

    *cut, constant = step()
    for result in (*cut, state):
        with refused("a training step returned"):
            graph.backward((result + w).sum(), w)
    close(graph.backward((constant + w).sum(), w), [1, 1])
    close(graph.backward(((cut[0] > 0.5) * w).sum(), w), [0, 1])


def test_a_gradient_for_a_value_within_a_checkpoint_is_refused():
    w = tensor.parameter(START)
    hidden, result = graph.checkpoint(lambda w: (h := w * w, h * 3))(w)
    with refused("a checkpoint"):
        graph.backward((result + hidden).sum(), hidden)
    close(graph.backward((result + hidden).sum(), w), 8 * START)


def test_a_learned_scale_of_attention_has_a_gradient():
    scale, x = tensor.parameter(0.5), np.float32([[1, 0], [0, 2]])
    plain = op.softmax(x @ x.T * scale) @ x
    both = (op.flash_attention(x, x, x, scale=scale), plain)
    close(*graph.module(lambda: [graph.backward(y.sum(), scale) for y in both])())


def test_a_loop_stays_flat_and_remembers_every_batch():
    batches = [tensor.from_numpy(START + n) for n in range(150)]
    first = w = tensor.parameter(START)
    counts, steps = [], tensor.zeros(())
    for batch in batches:
        w = w - 0.01 * graph.backward((w * batch).sum(), w)
        steps.assign(steps + 1)
        if batch is batches[80] or batch is batches[-1]:
            gc.collect()
            counts.append(sum(type(x) is nodes.Node for x in gc.get_objects()))
    assert counts[1] <= counts[0]
    for early in (first, batches[0], batches[100]):
        with refused("updated by a gradient"):
            graph.backward((w + early).sum(), early)
