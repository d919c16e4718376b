import subprocess
import sys

import pytest

SCRIPT = """
import gc, weakref
import triton
from fastdecode.serving.heap import freeze_heap

def create_cycle():
    node = type("Node", (), {})()
    node.parent = node
    return weakref.ref(node)

earlier_cycle, object_count = create_cycle(), len(gc.get_objects())
freeze_heap()
later_cycle = create_cycle()
gc.collect()
print(earlier_cycle(), later_cycle(), len(gc.get_objects()) < object_count / 100)
"""

SERVE_SCRIPT = """
import gc
from fastdecode.cli import main
from fastdecode.serving.http import server

def report_heap(app, engine, listener, grace):
    print(gc.get_freeze_count() > 100 * len(gc.get_objects()))

server.run_server = report_heap
main()
"""


def test_a_frozen_heap_is_not_visited_and_leaks_nothing():
    pytest.importorskip("triton")
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("None None True\n", "")


def test_the_server_freezes_the_heap_before_it_serves(model_directory):
    command = [sys.executable, "-c", SERVE_SCRIPT, "serve", model_directory, "--port", "0", "--device", "cpu"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.stdout == "True\n", process.stderr
