"""A script that compiles the grammar on stdin and discards it. Its arguments: llguidance's directory, CPU seconds.

llguidance cannot be interrupted, and a long chain of references overflows its stack, which kills the process. So each
new grammar is first compiled here. The script imports as little as possible, since it starts once per grammar.
"""

import signal
import sys
import threading
import types

_STACK_BYTES = 2 * 2**20  # a quarter of the usual stack of the thread that compiles the grammar afterwards


def compile_grammar(directory: str, source: str) -> None:
    package = sys.modules["llguidance"] = types.ModuleType("llguidance")  # skips the imports of its __init__
    package.__path__ = [directory]
    from llguidance._lib import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    if matcher.is_error():  # it may only name a special token that this tokenizer lacks
        LLMatcher.validate_grammar(source)
    else:
        matcher.compute_bitmask()
    print("done")


if __name__ == "__main__":
    if hasattr(signal, "setitimer"):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))  # SIGPROF terminates the process
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_grammar, args=(sys.argv[1], sys.stdin.buffer.read().decode())).start()
