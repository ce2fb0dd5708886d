"""Fork and spawn, Ctrl-C, idle threads and exit."""

import pytest
from support.scripts import check_script

WORK = """
tf.config.threading.set_intra_op_parallelism_threads(3)

@tf.function
def slope(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(x @ x)
    return tape.gradient(y, x)

def work(size):
    assert float(slope(tf.ones([size, size]))[0, 0]) == 2 * size
    return tf.constant(size)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_work_while_the_parents_threads_trace_and_compile(tmp_path, method):
    script = f"""
def keep_busy():
    for size in range(200, 10**6):
        if done.is_set():
            return
        work(size)

if __name__ == "__main__":
    work(256)
    done = threading.Event()
    threading.Thread(target=keep_busy).start()
    try:
        for size in range(250, {256 if method == "fork" else 251}):
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                results = pool.map_async(work, [256, size + 50]).get(60)
            assert [int(x) for x in results] == [256, size + 50]
    finally:
        done.set()
"""
    check_script(tmp_path, WORK + script)


def test_ctrl_c_stops_a_compiled_loop(tmp_path):
    script = """
@tf.function
def flat(x, n):
    while n != 0:
        x, n = tf.sin(x), n - 1
    return x

@tf.function
def nested(x, n):
    def repeat(x, depth):
        if not depth:
            return tf.sin(x)
        for _ in tf.range(tf.minimum(tf.abs(n) * 7, 7)):
            x = repeat(x, depth - 1)
        return x
    return repeat(x, 12)

def interrupt():
    sent.append(time.process_time())
    os.kill(os.getpid(), signal.SIGINT)

for loop, size in [(flat, 1), (flat, 1 << 22), (nested, 1)]:
    x, sent = tf.ones([size]), []
    loop(x, tf.constant(0, tf.int64))
    threading.Timer(0.2, interrupt).start()
    try:
        signal.alarm(30)
        loop(x, tf.constant(-1, tf.int64))
        sys.exit("the loop ended by itself")
    except KeyboardInterrupt:
        assert time.process_time() - sent[0] < 1
    assert float(loop(x, tf.constant(0, tf.int64))[0]) == 1
    work(200)
"""
    check_script(tmp_path, WORK + script)


def test_idle_threads_sleep(tmp_path):
    script = """
with tf.experimental.async_scope():
    work(256)
time.sleep(0.2)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.01
"""
    check_script(tmp_path, WORK + script, OPENBLAS_NUM_THREADS="1")


BACKGROUND = {
    "kernels": "work(256)",
    "an endless loop": "tf.function(lambda: tf.while_loop(lambda x: x < 2, tf.sin, [1.0]))()",
    "host calls": "zeta(x)",
}


@pytest.mark.parametrize("name", BACKGROUND)
def test_exit_is_clean_while_daemon_threads_run(tmp_path, name):
    script = f"""
x = tf.ones([100_000])
zeta = tf.function(lambda x: tf.math.zeta(2.0, tf.exp(x)) * 2)

def forever():
    while True:
        {BACKGROUND[name]}

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

work(256), zeta(x)
sys.modules["last"] = SlowToGo()  # So that the threads wake while the interpreter is taken down.
for _ in range(2):
    threading.Thread(target=forever, daemon=True).start()
time.sleep(0.4)
"""
    check_script(tmp_path, WORK + script)
