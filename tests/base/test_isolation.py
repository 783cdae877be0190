import gc
import multiprocessing
import os
import signal

from tessera_tvm.base import isolation


def test_a_child_leaves_its_parents_garbage_alone():
    class Session:
        def __del__(self):
            closed.append(True)

    def collect():
        gc.collect()
        return len(closed)

    closed, session = [], Session()
    session.cycle = session
    gc.collect()  # which makes it old, so that it stays until the next full collection
    del session
    assert isolation.isolated(collect, isolation.Limits(60, None)).value == 0
    assert collect() == 1


def test_children_run_at_once_and_each_has_its_own_outcome():
    both = multiprocessing.get_context("fork").Barrier(2)

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    works = [both.wait, crash, both.wait, lambda: 1 / 0]
    first, crashed, second, raised = isolation.isolated_many(works, isolation.Limits(60, None), 2)
    assert {first.value, second.value} == {0, 1}
    assert (crashed.death, raised.death) == ("SIGKILL", "exit 1")
    assert "ZeroDivisionError" in raised.output
