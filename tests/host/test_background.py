import threading
import weakref
from functools import partial

import pytest

from gpu_birch.host.runtime.background import Task, ThreadPool


def test_blocked_tasks_do_not_delay_later_ones():
    pool, barrier = ThreadPool(), threading.Barrier(4, timeout=60)
    for task in [pool.submit(barrier.wait) for _ in range(4)]:
        task.join()
    assert not barrier.broken


def test_tasks_beyond_max_threads_share_a_thread():
    pool, threads = ThreadPool(), []
    for task in [pool.submit(lambda: threads.append(threading.current_thread()), 1) for _ in range(5)]:
        task.join()
    assert len(threads) == 5 and len(set(threads)) == 1 and threads[0].daemon


def test_join_returns_after_the_timeout_while_the_task_is_blocked():
    event, results = threading.Event(), []
    task = ThreadPool().submit(lambda: results.append(event.wait()))
    task.join(timeout=0.01)
    assert not results
    event.set()
    task.join()
    assert results == [True]


def test_join_reraises_the_exception():
    with pytest.raises(ZeroDivisionError):
        ThreadPool().submit(lambda: 1 / 0).join()


def test_unstarted_task_runs_once_on_the_calling_thread():
    threads = []
    task = Task(lambda: threads.append(threading.current_thread()))
    task.run_or_join()
    task.run()
    assert threads == [threading.current_thread()]


def test_arguments_are_released_before_join_returns():
    argument = threading.Event()
    reference, task = weakref.ref(argument), ThreadPool().submit(partial(id, argument))
    del argument
    task.join()
    assert reference() is None
