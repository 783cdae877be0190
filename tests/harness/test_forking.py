import gc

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
