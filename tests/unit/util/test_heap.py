import sys
import threading
import weakref

from harness._util import heap


class Kind:
    pass


class Subkind(Kind):
    pass


def test_it_finds_a_class_and_its_subclasses_beside_a_dead_proxy():
    made, _dead = {Kind(), Subkind()}, weakref.proxy(Kind())
    assert set(heap.instances(Kind)) == made


def test_no_other_thread_sees_its_objects_held():
    bystander, _many = [], [[] for _ in range(200_000)]
    counts, done = {sys.getrefcount(bystander)}, threading.Event()

    def count():
        while not done.is_set():
            counts.add(sys.getrefcount(bystander))

    (thread := threading.Thread(target=count)).start()
    for _ in range(5):
        heap.instances(Kind)
    done.set()
    thread.join()
    assert len(counts) == 1
