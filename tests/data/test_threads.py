"""Threads that read ahead: that they run at once, pass errors on, and stop."""

import itertools
import subprocess
import sys
import threading
import traceback

import pytest

import tapeflow as tf

Dataset = tf.data.Dataset
PATIENCE = 30  # Seconds after which a wait counts as a deadlock.


def generated(generator):
    return Dataset.from_generator(generator, output_signature=tf.TensorSpec([], tf.int64))


def in_python(function):
    return lambda x: tf.py_function(function, [x], tf.int64)


THREADED = {
    "prefetch": lambda dataset: dataset.prefetch(2),
    "map": lambda dataset: dataset.map(tf.identity, num_parallel_calls=3),
    "interleave": lambda dataset: Dataset.range(1).interleave(lambda _: dataset, 2, 1, 2),
    "all": lambda dataset: dataset.prefetch(1).map(tf.identity, 2).prefetch(tf.data.AUTOTUNE),
}


def started_by(action):
    before = set(threading.enumerate())
    action()
    return set(threading.enumerate()) - before


def assert_stopped(threads):
    assert threads
    for thread in threads:
        thread.join(PATIENCE)
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("calls", [2, tf.data.AUTOTUNE])
def test_parallel_calls_run_at_once_and_keep_their_order(calls):
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def meet(x):
        barrier.wait()
        return x

    assert list(Dataset.range(6).map(in_python(meet), calls).as_numpy_iterator()) == [*range(6)]


def test_prefetch_reads_ahead_as_far_as_its_buffer():
    made, full = [], threading.Event()

    def numbers():
        for i in itertools.count():
            made.append(i)
            if i == 3:
                full.set()
            yield i

    iterators = [iter(generated(numbers).prefetch(3))]
    threads = started_by(lambda: next(iterators[0]))
    assert full.wait(PATIENCE)
    iterators.clear()
    assert_stopped(threads)
    assert made == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", THREADED)
def test_a_dropped_iterator_stops_its_threads_and_closes_its_generator(kind):
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    iterators = [iter(THREADED[kind](generated(endless)))]
    threads = started_by(lambda: next(iterators[0]))
    iterators.clear()
    assert_stopped(threads)
    assert closed.wait(PATIENCE)


@pytest.mark.parametrize("kind", THREADED)
def test_an_exception_reaches_the_reader_in_its_place_with_its_traceback(kind):
    def picky(x):
        if x == 2:
            raise KeyError("not two")
        return x

    iterators = [iter(THREADED[kind](Dataset.range(99).map(in_python(picky))))]
    threads = started_by(lambda: next(iterators[0]))
    assert int(next(iterators[0])) == 1
    with pytest.raises(KeyError, match="not two") as caught:
        next(iterators[0])
    assert traceback.extract_tb(caught.tb)[-1].name == "picky"
    assert int(next(iterators[0])) == 3
    del caught  # Its frames hold the iterator.
    iterators.clear()
    assert_stopped(threads)


def test_an_exception_in_a_generator_ends_it_and_is_never_skipped():
    def broken():
        yield 1
        raise OSError("the disk is gone")

    for dataset in generated(broken).skip(5), generated(broken).shuffle(9).batch(4).prefetch(1):
        with pytest.raises(OSError, match="the disk is gone"):
            list(dataset)


def test_stop_iteration_in_a_function_is_no_quiet_end():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(Dataset.range(3).map(in_python(lambda _: next(iter([])))))


def test_an_interrupted_iterator_does_not_pass_for_a_finished_one():
    def interrupted():
        yield 1
        raise KeyboardInterrupt

    iterator = iter(generated(interrupted).prefetch(1))
    with pytest.raises(KeyboardInterrupt):
        list(iterator)
    with pytest.raises(tf.errors.FailedPreconditionError, match="interrupted"):
        next(iterator)


def test_a_cancelled_pass_leaves_no_cache():
    cached = Dataset.range(50).prefetch(1).cache()
    iterators = [iter(cached.prefetch(2))]
    threads = started_by(lambda: next(iterators[0]))
    iterators.clear()
    assert_stopped(threads)
    assert len(list(cached)) == 50


def test_threads_that_share_an_iterator_get_each_element_once():
    iterator, found = iter(generated(lambda: range(500))), []
    threads = [threading.Thread(target=lambda: found.extend(map(int, iterator))) for _ in range(3)]
    for thread in threads:
        thread.start()
    assert_stopped(threads)
    assert sorted(found) == list(range(500))


def test_a_process_ends_with_busy_threads_and_its_forked_child_does_not_hang():
    script = """
import os
import tapeflow as tf
iterator = iter(tf.data.Dataset.counter().map(tf.square, 2).prefetch(1000))
next(iterator)
if os.fork() == 0:
    try:
        next(iterator)
    except tf.errors.FailedPreconditionError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0 and b"did not survive a fork" in done.stdout, done.stderr
